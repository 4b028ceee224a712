"""Seeded schedules of cloud faults and kills, run through the real resources, guard, `extend` and `reap`.

    python -m tests.infra.rental.soak [SCHEDULES [FIRST_SEED]]

Modelled instead of real: the clock, the clouds behind their protocol, SSH, the watchdog and Pulumi's engine.
"""

import contextlib
import math
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.config import names
from gpubench.infra.config.settings import Settings
from gpubench.infra.pulumi import resources
from gpubench.infra.remote import ssh
from gpubench.infra.rental import booting, deadlines, download, guard, reap, rentals, store
from tests.infra.rental.simulation import EPOCH, Client, Clock, Clouds, Process, Weather

STACK = "rtx5090"
GRACE_S = 60  # the budget's reserve, and the time allowed after a cloud's recovery or a laptop's waking
CRON_S = 60
STORY_S = 1500
FOREIGN_NAMES = [
    "training",
    "gpubench",
    "gpubench-rtx5090",
    "gpubench-rtx5090-0a1b2c3d",
    "my-gpubench-a-0a1b2c3d-1700000000",
]


class Schedule:
    """`layer` is the one that the schedule never takes away. The others come and go."""

    def __init__(self, seed, layer=None):
        self.random = rng = random.Random(seed)
        self.layer = layer or rng.choice(["guard", "guard", "watchdog", "reap"])
        self.clock = Clock()
        self.weather = Weather(
            fault_rate=rng.choice([0, 0.1, 0.25]),
            list_lag_s=rng.choice([0, 0, 45]),
            delete_lag_s=rng.choice([0, 0, 15]),
            no_stock=rng.choice([0, 0.3]),
            watchdogs=self.layer == "watchdog" or (self.layer == "guard" and rng.random() < 0.5),
        )
        if self.layer != "watchdog":  # which cannot act where no container runs
            self.weather.bad_hosts, self.weather.leftovers = rng.choice([0, 0.4]), rng.choice([0, 0.2])
        if self.layer == "guard":  # only the desk learns the billed rate
            self.weather.price_factor = rng.choice([1, 1, 1.3, 2.5])
        if rng.random() < 0.25:
            self.weather.outage = self._window(20, 400)
        if rng.random() < 0.25:
            self.clock.nap = self._window(30, 1200)
        self.clock.desk_error_s = rng.choice([0, 0, 3600, -3600])
        self.clouds = Clouds(self.clock, rng, self.weather)
        self.clouds.on_create = self._created
        self.settings = Settings(
            card=STACK,
            cloud=rng.choice([("runpod",), ("vast",), ("runpod", "vast")]),
            budget_usd=rng.choice([0.1, 0.15, 0.3, 1.0]),
            max_minutes=rng.choice([4, 8, 12]),
            boot_minutes=2,
            run_minutes=1,
        )
        self.state, self.updating = {}, None  # Pulumi's state, and the holder of its lock
        self.guards, self.commands = {}, []
        self.extended_s, self.budgets = Counter(), {}
        self.violations, self.events = [], Counter()

    def run(self):
        rng = self.random
        far = names.pod_name(names.new_tag(STACK), EPOCH + 10**6)
        self.foreign = [
            self.clouds.add(cloud=cloud, name=name, account=account, usd_per_hour=1)
            for cloud in ("runpod", "vast")
            for name, account in [*((each, "ours") for each in (*FOREIGN_NAMES, far)), (far, "other")]
        ]
        self._command("up", self.up, 0)
        for _ in range(rng.randint(1, 6)):
            name = rng.choice(["up", "up", "destroy", "destroy", "down", "extend", "extend", "mishap"])
            self._command(name, getattr(self, name), rng.uniform(0, rng.choice([5, 100, 700])))
        for delay_s in (90, 300):
            self._command("collect", self.collect, delay_s)
        self.clock.start(Process("fate", on_laptop=False), self._fate)
        with tempfile.TemporaryDirectory() as home, self._wired(home):
            self.clock.run()
        self._judge()
        return self

    def up(self):
        with self._pulumi() as (lease, pod, save):
            inputs = {"stack": STACK, "clouds": list(self.settings.cloud), "settleSeconds": 60}
            save("lease", self.state.get("lease") or lease.create(inputs))
            inputs = {"tag": self.state["lease"]["tag"], "stack": STACK, "settings": _plain(self.settings)}
            change = pod.diff(self.state["pod"], inputs) if self.state.get("pod") else None
            if change == "replace":
                pod.delete(self.state["pod"])
                save("pod", None)
            if change != "none":
                save("pod", pod.update(self.state["pod"], inputs) if change == "update" else pod.create(inputs))

    def destroy(self):
        with self._pulumi() as (lease, pod, save):
            tag = self.state.get("lease") and self.state["lease"]["tag"]
            for name, resource in (("pod", pod), ("lease", lease)):
                if self.state.get(name):
                    resource.delete(self.state[name])
                    save(name, None)
            if tag:
                self._claims_gone(tag, "destroy")

    def down(self):
        for lease in store.of_stack(STACK):
            began = self.clock.t
            rentals.close(lease, self._say)
            self._claims_gone(lease.tag, "down", began)

    def collect(self):
        lease = rentals.find(STACK).lease
        with lease.editing():
            for attempt in lease.billing:
                attempt.used = True

    def extend(self):
        rental, seconds = rentals.find(STACK), self.random.choice([60, 200])
        line, budget_usd = self.clouds.ledger[int(rental.attempt.pod_id) - 1], self.random.choice([None, 1.5])
        # An extension that was cut short may have reached some layers, and the user did ask for it.
        self.extended_s[line] += seconds
        self.budgets[line.rented_by] = budget_usd or self.budgets.get(line.rented_by)
        deadlines.extend(rental.lease, rental.attempt, seconds, budget_usd)
        self.events["extended"] += 1

    def mishap(self):
        what = self.random.choice(["vanish", "stop", "set the clock"])
        if what == "set the clock":
            self.clock.desk_error_s = 0
        for line in (line for line in self._ours() if line.ended is None and line.listed_from < self.clock.t):
            if what == "vanish":
                self.clouds.end(line, "host")
            line.stopped |= what == "stop" and self.layer != "watchdog"

    def _command(self, name, work, delay_s):
        rng = self.random
        process = Process(name, account="other" if name in ("destroy", "down") and rng.random() < 0.15 else "ours")
        process.interrupted = process.orphaned = False
        self.commands.append(self.clock.start(process, work, delay_s))
        if rng.random() < 0.45:
            how, after_s = rng.choice(["kill", "kill", "ctrl-c", "kill the CLI"]), rng.uniform(0, rng.choice([3, 90]))
            self.clock.start(Process("signal"), lambda: self._signal(process, how), delay_s + after_s)

    def _signal(self, process, how):
        if not process.done:
            self.events[f"{how} in {process.name}"] += 1
            process.interrupted, process.orphaned = True, how == "kill the CLI"
            if how == "kill":
                self.clock.kill(process)

    @contextlib.contextmanager
    def _pulumi(self):
        me, holder = self.clock.running, self.updating
        if holder and not (holder.done or holder.killed or holder.orphaned):
            raise GpubenchError("the stack is locked")
        self.updating = me

        def save(name, state):
            self.clock.sleep(0.05)
            if me.orphaned:
                raise GpubenchError("the CLI is dead")
            self.state[name] = _plain(state)

        yield (
            *(kind(self._say, lambda: me.interrupted) for kind in (resources.LeaseResource, resources.PodResource)),
            save,
        )

    def _fate(self):
        """Takes away the layers that this schedule may do without, and runs a colleague's cron job."""
        while self.clock.t < EPOCH + STORY_S or (self._busy() and self.clock.t < EPOCH + 10 * STORY_S):
            self.clock.sleep(CRON_S)
            if self.layer == "watchdog" and self.random.random() < 0.5:
                for process in self.guards.values():
                    self.clock.kill(process)
            if self.layer == "reap":
                self.commands.append(self.clock.start(Process("reap", on_laptop=False), self._reap))
        self.never_ended = [line for line in self._ours() if line.ended is None]
        for line in self.never_ended:
            self.clouds.end(line, "nobody")
        for process in [*self.guards.values(), *self.commands]:
            self.clock.kill(process)

    def _busy(self):
        waiting = [each for each in self.commands if not each.done and each.name != "reap"]
        return waiting or any(line.ended is None for line in self._ours())

    def _reap(self):
        if targets := [found for found in reap.survey([]).found if found.expired]:
            reap.reap(targets, self._say)

    def _ensure_guard(self, lease):
        self.clock.check_alive()
        if self.layer == "reap" or self._guard_of(lease):
            return False
        process = Process("guard", account=self.clock.running.account)

        def watch():
            if found := store.load(lease.tag):
                guard.Guard(found).watch(release=lambda: self.guards.pop(lease.tag))

        self.guards[lease.tag] = self.clock.start(process, watch, 0.2)
        return True

    def _guard_of(self, lease):
        process = self.guards.get(lease.tag)
        return process if process and not (process.done or process.killed) else None

    def _reach(self, attempt):
        self.clock.sleep(self.random.uniform(0.1, 1))
        line = self.clouds.ledger[int(attempt.pod_id) - 1]
        if line.ended or line.stopped:
            self.clock.sleep(ssh.CONNECT_S - 1)
            raise ssh.Unreachable("no answer")
        return line

    def _wired(self, home):
        editing = store.Lease.editing

        def interleaved(lease, **options):
            self.clock.sleep(0.001)
            return editing(lease, **options)

        def rescue(lease, attempt, say, seconds):
            if self.clouds.refusing():  # as when it is the laptop's network that is down
                self.clock.sleep(min(seconds, ssh.CONNECT_S))
                raise ssh.Unreachable("no answer")
            self._reach(attempt)
            self.clock.sleep(max(seconds - 1, 0) if self.random.random() < 0.2 else 0)
            return []

        stack = contextlib.ExitStack()
        stack.enter_context(mock.patch.dict(os.environ, HOME=home))
        for owner, replacements in {
            clock: {"now": self.clock.now, "monotonic": self.clock.monotonic, "sleep": self.clock.sleep},
            clouds: {"open_paid": lambda name: Client(self.clouds, name)},
            store: {"_sync": lambda path: None},
            store.Lease: {"editing": interleaved},
            resources: {"project_root": lambda: Path(home)},
            ssh: {"public_key": lambda lease: "key"},
            booting: {"knock": lambda _, attempt, __: self._reach(attempt) and booting.Answer("key", "/", "ready")},
            deadlines: {"write_on_pod": lambda _, attempt, to: setattr(self._reach(attempt), "watchdog_deadline", to)},
            download: {"rescue": rescue},
            guard: {
                "ensure": self._ensure_guard,
                "pid": self._guard_of,
                "stop": lambda lease: (process := self._guard_of(lease)) and self.clock.kill(process),
                "traceback": mock.Mock(print_exc=lambda: self.violations.append(f"guard: {sys.exc_info()[1]!r}")),
            },
        }.items():
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        return stack

    def _say(self, text):
        if text.startswith("Billing has stopped"):
            self._claims_gone(names.parse(text.split("shows ")[1].split(". ")[0]).tag, "the Pod's delete")

    def _claims_gone(self, tag, who, rented_before=math.inf):
        self.events["proofs"] += 1
        if not self.clock.running.orphaned and any(line.created < rented_before for line in self.clouds.billing(tag)):
            self.violations.append(f"{who} reported success at {self.clock.t - EPOCH:.0f} s with a pod billing")

    def _created(self, line):
        if len(self.clouds.billing(line.tag)) > 1:
            self.violations.append(f"a second pod was rented at {self.clock.t - EPOCH:.0f} s")

    def _ours(self):
        return [line for line in self.clouds.ledger if line.rented_by]

    def _window(self, shortest_s, longest_s):
        start = EPOCH + self.random.uniform(0, 700)
        return start, start + self.random.uniform(shortest_s, longest_s)

    def _judge(self):
        self.violations += self.clock.crashes
        self.violations += [f"the foreign pod {line.name} was touched" for line in self.foreign if line.touched]
        # Nobody can end a pod while the cloud refuses, nor can a laptop that sleeps.
        helpless = [self.weather.outage, *([self.clock.nap] if self.layer == "guard" else [])]
        if self.layer == "reap":
            helpless = [(start, end + CRON_S) for start, end in helpless]
        spent = Counter()
        for line in self._ours():
            self.events[f"ended by {line.ended_by}"] += 1
            due = line.created + self.settings.max_minutes * 60 + self.extended_s[line]
            lateness_s = 0
            if self.layer == "reap":  # a name that cannot change carries up to twice the time
                lateness_s = CRON_S
                due = max(due, line.created + self.settings.max_minutes * 120 * (line.cloud == "runpod")) + CRON_S
            for start, end in sorted(helpless):
                due = max(due, end) if start < due + GRACE_S else due
            if line.ended > due + GRACE_S:
                self.violations.append(f"pod {line.id} billed {line.ended - due:.0f} s past its deadline")
            excused_s = sum(
                max(0, min(end + GRACE_S, line.ended) - max(start, line.created)) for start, end in helpless
            )
            billed_s = max(0, line.ended - line.created - excused_s - lateness_s)
            spent[line.rented_by] += line.usd_once + line.usd_per_hour * billed_s / 3600
        for up, usd in spent.items():
            if usd > (budget_usd := self.budgets.get(up) or self.settings.budget_usd):
                self.violations.append(f"${usd:.4f} was spent of a budget of ${budget_usd}")
        self.events["cloud faults"] += self.clouds.faults


def _plain(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def main(count=1000, first=0):
    events, failed, started = Counter(), 0, time.process_time()
    for seed in range(first, first + count):
        schedule = Schedule(seed).run()
        events += schedule.events
        failed += bool(schedule.violations)
        for violation in schedule.violations:
            print(f"seed {seed} ({schedule.layer}): {violation}", flush=True)
    print("\n".join(f"{number:8} {event}" for event, number in sorted(events.items())))
    print(f"{count} schedules, {failed} failed, in {time.process_time() - started:.0f} CPU seconds")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
