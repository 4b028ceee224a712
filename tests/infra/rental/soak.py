"""Seeded schedules of cloud faults and kills, run through the real resources, guard and commands.

    python -m tests.infra.rental.soak [SCHEDULES [FIRST_SEED]]

Modelled instead of real: the clock, the clouds, SSH with the download, the watchdog and Pulumi's engine.
"""

import contextlib
import errno
import math
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.config import names, projects, tools
from gpubench.infra.config.settings import Settings
from gpubench.infra.pulumi import resources
from gpubench.infra.remote import admission, download, ssh
from gpubench.infra.rental import booting, deadlines, ending, guard, guard_process, locks, reap, rentals, store
from gpubench.infra.rental.events import Reason
from tests.infra.rental.simulation import EPOCH, Client, Clock, Clouds, Job, Process, Weather

STACK = "rtx5090"
GRACE_S = 60  # the budget's reserve, and the time allowed after a cloud's recovery or a laptop's waking
CRON_S = 60
STORY_S = 1500
HEALTHY = admission.Admission(expected=None, found=None, rejection=None, findings=[])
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
        if self.layer == "guard":  # only the client learns the billed rate
            self.weather.price_factor = rng.choice([1, 1, 1.3, 2.5])
        if rng.random() < 0.25:
            self.weather.outage = self._window(20, 400)
        if rng.random() < 0.25:
            self.clock.nap = self._window(30, 1200)
        for trouble, longest_s in (("broken_link", 400), ("full_disk", 400), ("flapping", 600)):
            if rng.random() < 0.25:
                setattr(self.weather, trouble, self._window(20, longest_s))
        self.weather.link_bytes_per_s = rng.choice([1e8, 2e6, 3e5])
        self.clock.client_error_s = rng.choice([0, 0, 3600, -3600])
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
        self.nows, self.destroys, self.hogs = [], [], []
        self.named, self.recorded = set(), set()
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
            name = rng.choice(
                ["up", "up", "destroy", "destroy", "down", "extend", "mishap", "status", "hog", "fab_run"]
            )
            self._command(name, getattr(self, name), rng.uniform(0, rng.choice([5, 100, 300, 700])))
        for delay_s in (50, 90, 150, 300):
            self._command("collect", self.collect, delay_s)
        self.clock.start(Process("fate", on_laptop=False), self._fate)
        with tempfile.TemporaryDirectory() as home, self._wired(home):
            self.clock.run()
            self.clock.start(Process("status", on_laptop=False), self._last_status, 10**5)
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
                self.destroys.append(self.clock.t)
                pod.delete(self.state["pod"])
                save("pod", None)
            if change != "none":
                save("pod", pod.update(self.state["pod"], inputs) if change == "update" else pod.create(inputs))

    def destroy(self):
        with self._pulumi() as (lease, pod, save):
            self.destroys.append(self.clock.t)
            tag = self.state.get("lease") and self.state["lease"]["tag"]
            for name, resource in (("pod", pod), ("lease", lease)):
                if self.state.get(name):
                    resource.delete(self.state[name])
                    save(name, None)
            if tag:
                self._claims_gone(tag, "destroy")

    def down(self):
        for lease in store.of_stack(STACK):
            self.nows.append(began := self.clock.t)
            rentals.close(lease, Reason.NOW, self._say, rentals.DOWN_S)
            self._claims_gone(lease.tag, "down", began)

    def collect(self, own=None):
        rental, rng = rentals.find(STACK), self.random
        with rental.in_use():
            line = self._reach(rental.attempt)
            # The agent takes no job once a download has stopped them all.
            if not rental.is_up() or not rental.attempt.ready:
                return
            job = Job(
                f"run{self.events['jobs']}", self.clock.t, self.clock.t + rng.uniform(5, 400), rng.choice([1e3, 5e5])
            )
            self.events["jobs"] += 1
            line.jobs.append(job)
            (own if own is not None else set()).add(job.stamp)
            rental.started(job.stamp)
            while not rental.is_downloaded(job.stamp) and not self.clock.running.interrupted:
                self.clock.sleep(10)
                with contextlib.suppress(ssh.Unreachable):
                    rental.download(None, self._say, lambda: self.clock.running.interrupted)

    def fab_run(self):
        """On the pod that is up, which it then ends."""
        own = set()
        with contextlib.suppress(GpubenchError):
            self.collect(own)
        if self.clock.running.interrupted:
            self.nows.append(self.clock.t)
            rentals.end_now(STACK, self._say)
        elif own:
            rentals.end_after_run(STACK, self._say, own)

    def status(self):
        known = store.everything()
        reap.survey(known)
        for lease in known:
            ending.catch_up(lease)
            guard.revive(lease)

    def hog(self):
        """A process that is suspended while it has the lease's lock."""
        for lease in store.everything():
            with contextlib.suppress(OSError), locks.held(lease.folder / "lease.lock", 5):
                self.hogs.append((self.clock.t, self.clock.t + (seconds := self.random.choice([17, 45]))))
                self.clock.sleep(seconds)

    def _last_status(self):
        """Long afterwards, and in calm weather: what no guard was left to name, this does."""
        self.weather.fault_rate = 0
        for lease in store.everything():
            with contextlib.suppress(GpubenchError):
                ending.end(lease, Reason.NOW, self._say, 0)
            rentals.report(lease, self._say)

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
            self.clock.client_error_s = 0
        for line in (line for line in self._ours() if line.ended is None and line.listed_from < self.clock.t):
            if what == "vanish":
                self.clouds.end(line, "host")
            if what == "stop" and self.layer != "watchdog":
                line.stopped = line.stopped or self.clock.t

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
            # As the guard's process looks once more for work after its last lease has none.
            while (found := store.load(lease.tag)) and found.billing:
                guard_process.Watch(found, lambda: True).run()
                self.clock.sleep(0.5)

        self.guards[lease.tag] = self.clock.start(process, watch, 0.2)
        return True

    def _guard_of(self, lease):
        process = self.guards.get(lease.tag)
        return process if process and not (process.done or process.killed) else None

    def _reach(self, attempt):
        self.clock.sleep(self.random.uniform(0.1, 1))
        line = self.clouds.ledger[int(attempt.pod_id) - 1]
        if self._is_cut(line):
            self.clock.sleep(ssh.CONNECT_S - 1)
            raise ssh.Unreachable("no answer")
        return line

    def _is_cut(self, line):
        # An outage of the API is this machine's own, so it takes the link too.
        return line.ended or line.stopped or self.clouds.refusing() or self.clouds.during(self.weather.broken_link)

    def _download(self, source, results, *, done, admit, keep_going, stop_jobs=False, connection=None):
        if not source.login.address:
            raise ssh.Unreachable("no address")
        line, received, silent_s = self.clouds.ledger[source.login.address.port - 1], 0, 0

        def wait_for_a_byte(left=0):
            nonlocal silent_s
            while True:
                self.clock.sleep(0.5)
                silent_s = silent_s + 0.5 if self._is_cut(line) else 0
                if not keep_going(download.Progress(int(received), int(left), 1, silent_s)):
                    raise download.Stopped("stopped")
                if silent_s >= ssh.CONNECT_S:
                    raise ssh.Unreachable("no answer")
                if not silent_s:
                    return

        wait_for_a_byte()
        for job in line.jobs if stop_jobs else []:
            job.ends = min(job.ends, self.clock.t)
        listed = {
            job: (job.written(self.clock.t), job.ends <= self.clock.t) for job in line.jobs if job.stamp not in done
        }
        for job, (size, _) in listed.items():
            admit(job.stamp)
            while job.received < size:
                if self.clouds.during(self.weather.full_disk):
                    raise OSError(errno.ENOSPC, "No space left on device")
                step = min(size - job.received, self.weather.link_bytes_per_s / 2)
                wait_for_a_byte(sum(size - each.received for each, (size, _) in listed.items()))
                job.received, received = job.received + step, received + step
        for job, (_, finished) in listed.items():
            job.downloaded |= finished
        runs = [download.RunCopy(job.stamp, results / job.stamp, over, over, []) for job, (_, over) in listed.items()]
        return download.Report(runs, not all(run.finished for run in runs), int(received))

    def _write(self, path, data, **_):
        """The lease's spare room is not modelled, so a full disk takes nothing."""
        if self.clouds.during(self.weather.full_disk):
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(data)
        self.recorded |= {stamp for stamp, done in msgspec.json.decode(data)["runs"].items() if done}

    def _wired(self, home):
        change = store.Lease.change

        def interleaved(lease, edit, **options):
            self.clock.sleep(0.001)
            return change(lease, edit, **options)

        stack = contextlib.ExitStack()
        stack.enter_context(mock.patch.dict(os.environ, HOME=home))
        for owner, replacements in {
            clock: {"now": self.clock.now, "monotonic": self.clock.monotonic, "sleep": self.clock.sleep},
            clouds: {"open_paid": lambda name: Client(self.clouds, name)},
            store: {"write_whole": self._write},
            store.Lease: {"change": interleaved},
            resources: {"project_root": lambda: Path(home), "_select_one_that_bills": lambda: None},
            projects: {"find": lambda: Path(home), "results": lambda _: Path(home, "results"), "user_folder": Path},
            tools: {"rewrite_table": lambda _: None},
            ssh: {"public_key": lambda folder: (folder / ssh.CLIENT_KEY).touch() or "key"},
            booting: {
                "knock": lambda _, attempt, *__: self._reach(attempt) and booting.Answer("key", "/", "ready"),
                "admit": lambda _, attempt, *__: self._reach(attempt) and HEALTHY,
            },
            deadlines: {"write_on_pod": lambda _, attempt, to: setattr(self._reach(attempt), "watchdog_deadline", to)},
            download: {"download": self._download, "name_losses": lambda folder, _: self.named.add(folder.name) or []},
            guard: {
                "ensure": self._ensure_guard,
                "is_at_work": self._guard_of,
            },
            guard_process: {
                "TICK_S": 1.0,
                "traceback": mock.Mock(print_exc=lambda: self.violations.append(f"guard: {traceback.format_exc()}")),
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
        start = EPOCH + self.random.uniform(0, self.random.choice([300, 700]))
        return start, start + self.random.uniform(shortest_s, longest_s)

    def _judge(self):
        self.violations += self.clock.crashes
        self.violations += [f"the foreign pod {line.name} was touched" for line in self.foreign if line.touched]
        # Nobody can end a pod while the cloud refuses, nor can a laptop that sleeps.
        self._judge_results()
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

    def _judge_results(self):
        """No result is lost unless the only-copy rule allows it, and then its record names it."""
        for line in self._ours():
            if not self._overlaps(self.weather.full_disk, line.created, line.ended):
                whole = {job.stamp for job in line.jobs if job.downloaded and job.stamp in self.recorded}
                self.violations += [f"{stamp} was downloaded, and then called lost" for stamp in whole & self.named]
            for job in (job for job in line.jobs if not job.downloaded):
                self.events[f"runs cut short by {(why := self._excuse(line, job))}"] += 1
                if not why:
                    self.violations.append(f"{job.stamp} was lost with pod {line.id} at {line.ended - EPOCH:.0f} s")
                # A disk that could not take the run's name in the lease cannot take its record either.
                if job.stamp not in self.named and not self._overlaps(self.weather.full_disk, job.started, line.ended):
                    self.violations.append(f"the loss of {job.stamp} was not named")

    def _excuse(self, line, job):
        weather, budget_usd = self.weather, self.budgets.get(line.rented_by) or self.settings.budget_usd
        earlier = [each for each in self._ours() if each.rented_by is line.rented_by and each.created < line.created]
        # An `up` that takes over a boot takes over its budget too.
        first = min(each.created for each in (*earlier, line))
        earlier = [each for each in self._ours() if not each.jobs and first - 90 < each.ended <= first] + earlier
        # The client counts a failed host until its end is proved, which is before the next is rented.
        starts = [*(each.created for each in earlier), line.created]
        spent_usd = sum(
            each.usd_once + each.usd_per_hour * (end - each.created + 5) / 3600
            for each, end in zip(earlier, starts[1:], strict=True)
        )
        paid_s = (min(budget_usd, self.settings.budget_usd) - spent_usd - line.usd_once) / line.usd_per_hour * 3600
        deadline = line.created + min(paid_s - GRACE_S, self.settings.max_minutes * 60)
        if line.ended_by == "host":
            return "the host"
        if any(line.created < at <= line.ended for at in self.nows):
            return "the user's word"
        if line.stopped and line.ended - line.stopped >= self.settings.settle_seconds - 40:  # it may flap first
            return "a stopped pod"
        silent = [weather.broken_link, weather.outage]
        unheard = weather.broken_link[0] < line.ended and min(start for start, _ in silent) <= line.ended - 120
        if unheard and any(at <= line.ended - 120 for at in self.destroys):
            return "a silent pod"
        troubles = [*silent, weather.full_disk, self.clock.nap, *self.hogs]
        calm = self.layer == "guard" and not any(self._overlaps(each, line.created, line.ended) for each in troubles)
        # In calm weather a job is stopped early enough, unless it outruns the link.
        if line.ended >= deadline - 25 and not (calm and not line.stopped and weather.link_bytes_per_s >= 2e6):
            return "the deadline"
        return None

    @staticmethod
    def _overlaps(window, start, end):
        return window[0] <= end and start <= window[1]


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
