"""A world for the real lifecycle code to run in: a virtual clock, processes that can be killed, and two clouds.

Each process is a thread, and only one runs at a time, so that a seed always gives the same history.
"""

import heapq
import itertools
import math
import threading
import traceback
from dataclasses import dataclass, field

from gpubench.errors import GpubenchError
from gpubench.infra.clouds.base import Address, NoStock, Offer, Pod, RateLimited, Unanswered
from gpubench.infra.config import names

EPOCH = 1_800_000_000.0
TIMEOUT_S = 20.0


class Killed(BaseException):
    """SIGKILL. It is raised again by whatever the process touches next, so its handlers achieve nothing."""


@dataclass(eq=False)
class Process:
    name: str
    account: str = "ours"
    on_laptop: bool = True
    killed: bool = False
    done: bool = False
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class Clock:
    def __init__(self):
        self.t = EPOCH
        self.client_error_s = 0.0
        self.nap = (math.inf, math.inf)  # when the laptop sleeps
        self.running = None
        self.crashes = []
        self._queue, self._order = [], itertools.count()
        self._over = threading.Semaphore(0)

    def start(self, process, work, delay_s=0.0):
        def main():
            process.turn.acquire()
            try:
                self.check_alive()
                work()
            except (Killed, GpubenchError):
                pass
            except BaseException:
                self.crashes.append(f"{process.name} crashed: {traceback.format_exc()}")
            process.done = True
            self._next().release()

        self._wake(process, delay_s)
        threading.Thread(target=main, daemon=True).start()
        return process

    def run(self):
        self._next().release()
        self._over.acquire()

    def kill(self, process):
        if not (process.done or process.killed):
            process.killed = True
            self._queue = [entry for entry in self._queue if entry[2] is not process]
            heapq.heapify(self._queue)
            heapq.heappush(self._queue, (self.t, next(self._order), process))

    def sleep(self, seconds):
        self.check_alive()
        me = self.running
        self._wake(me, seconds)
        if (turn := self._next()) is not me.turn:
            turn.release()
            me.turn.acquire()
        self.check_alive()

    def check_alive(self):
        if self.running.killed:
            raise Killed

    def now(self):
        self.check_alive()
        return self.t + (self.client_error_s if self.running.on_laptop else 0)

    def monotonic(self):
        asleep = min(max(self.t - self.nap[0], 0), self.nap[1] - self.nap[0]) if self.t > self.nap[0] else 0
        return self.t - EPOCH - (asleep if self.running.on_laptop else 0)

    def _wake(self, process, delay_s):
        at = self.t + delay_s
        if process.on_laptop and self.nap[0] <= at < self.nap[1]:
            at = self.nap[1]
        heapq.heappush(self._queue, (at, next(self._order), process))

    def _next(self):
        if not self._queue:
            return self._over
        self.t, _, self.running = heapq.heappop(self._queue)
        return self.running.turn


@dataclass(eq=False)
class Job:
    """It writes its output at an even pace."""

    stamp: str
    started: float
    ends: float
    bytes_per_s: float
    received: float = 0.0
    downloaded: bool = False  # all of it, after it had ended

    def written(self, t):
        return self.bytes_per_s * (min(t, self.ends) - self.started)


@dataclass(eq=False)
class Line:
    """A line of the ledger."""

    id: str
    cloud: str
    name: str
    account: str
    usd_per_hour: float
    created: float
    usd_once: float = 0.0
    rented_by: Process | None = None
    listed_from: float = 0.0
    boots_at: float = math.inf
    watchdog_deadline: float = math.inf
    hard_limit: float = math.inf
    stopped: float | None = None
    jobs: list = field(default_factory=list)
    deleting: bool = False
    ended: float | None = None
    ended_by: str | None = None
    touched: bool = False

    @property
    def tag(self):
        return (parsed := names.parse(self.name)) and parsed.tag


@dataclass
class Weather:
    fault_rate: float = 0.0
    outage: tuple = (math.inf, math.inf)  # every delete is refused
    list_lag_s: float = 0.0
    delete_lag_s: float = 0.0
    bad_hosts: float = 0.0
    leftovers: float = 0.0
    no_stock: float = 0.0
    price_factor: float = 1.0
    watchdogs: bool = True
    broken_link: tuple = (math.inf, math.inf)
    link_bytes_per_s: float = 1e8
    full_disk: tuple = (math.inf, math.inf)
    flapping: tuple = (math.inf, math.inf)  # listings leave out a healthy pod, or call it stopped, for 40 s in each 100


class Clouds:
    def __init__(self, clock, random, weather):
        self.clock, self.random, self.weather = clock, random, weather
        self.ledger = []
        self.faults = 0
        self.on_create = lambda line: None
        self._last_timeout = -math.inf

    def add(self, **facts):
        self.ledger.append(Line(id=str(len(self.ledger) + 1), created=self.clock.t, **facts))
        return self.ledger[-1]

    def billing(self, tag):
        return [line for line in self.ledger if line.tag == tag and line.ended is None]

    def end(self, line, by):
        if line.ended is None:
            line.ended, line.ended_by = self.clock.t, by

    def during(self, window):
        return window[0] <= self.clock.t < window[1]

    def refusing(self):
        return self.during(self.weather.outage)

    def misreports(self, line):
        """Never a pod that is being deleted: with a delete that lies too, no client could tell."""
        flapping = self.during(self.weather.flapping) and (self.clock.t - EPOCH) % 100 < 40
        return flapping and not line.deleting and self.random.choice(["missing", "stopped", "stopped"])

    def request(self, effect, lie=False):
        """A request takes time each way, and may be spoilt before or after it has its effect."""
        kinds = ["429", "503", "lost", "late-500", "dropped", *(["lie"] if lie else [])]
        fault = self.random.choice(kinds) if self.random.random() < self.weather.fault_rate else None
        self.faults += bool(fault)
        silence_s = 0.0
        if fault in ("lost", "dropped") and self.clock.t - self._last_timeout > 90:
            self._last_timeout, silence_s = self.clock.t, TIMEOUT_S
        self.clock.sleep(self.random.uniform(0.02, 0.5))
        if fault == "429":
            raise RateLimited("429", self.random.choice([1, 3, 5]))
        try:
            return None if fault in ("503", "dropped", "lie") else effect()
        finally:
            self.clock.sleep(silence_s + self.random.uniform(0.02, 0.5))
            if fault not in (None, "lie"):
                raise Unanswered(fault)

    def watchdog(self, line):
        while line.ended is None and not line.stopped:
            if self.clock.t >= min(line.watchdog_deadline, line.hard_limit) and not self.refusing():
                self.end(line, "watchdog")
            self.clock.sleep(2)


class Client:
    """The `Cloud` protocol, with the key of the process that opened it."""

    def __init__(self, clouds, name):
        self.clouds, self.clock, self.name = clouds, clouds.clock, name
        self.key_id = self.clock.running.account
        self.can_rename = name == "vast"
        self.skew_s = 0.0

    def account(self):
        return self.key_id if self.name == "vast" else None

    def offers(self, need):
        def search():
            rate = 0.69 if need.tier == "community" else 0.99
            hosts = [{"machine_id": f"{need.tier}{n}"} for n in range(4)] if self.name == "vast" else [{}]
            once = 0.01 if self.name == "vast" else 0.0
            return [
                Offer(cloud=self.name, tier=need.tier, id="1", usd_per_hour=rate, usd_once=once, machine=machine)
                for machine in hosts
            ]

        return self._ask(search)

    def create(self, offer, spec):
        def rent():
            clouds, random, weather = self.clouds, self.clouds.random, self.clouds.weather
            if random.random() < weather.no_stock:
                raise NoStock("taken")
            line = clouds.add(
                cloud=self.name,
                name=spec.name,
                account=self.key_id,
                usd_per_hour=offer.usd_per_hour * weather.price_factor,
                usd_once=offer.usd_once,
                rented_by=self.clock.running,
                listed_from=self.clock.t + random.uniform(0, weather.list_lag_s),
                watchdog_deadline=spec.deadline,
                hard_limit=spec.hard_limit,
            )
            clouds.on_create(line)
            if random.random() < weather.leftovers:
                line.stopped = self.clock.t
                raise Unanswered("it failed, yet left a pod", line.id)
            if random.random() >= weather.bad_hosts:
                line.boots_at = self.clock.t + random.uniform(5, 80)
                if weather.watchdogs:
                    process = Process("watchdog", on_laptop=False)
                    self.clock.start(process, lambda: clouds.watchdog(line), line.boots_at - self.clock.t)
            return self._pod(line)

        return self._ask(rent)

    def get(self, pod_id):
        return self._ask(lambda: (line := self._visible(pod_id)) and self._pod(line))

    def pods(self):
        def listed(line):
            recent = line.ended is None or self.clock.t < line.ended + self.clouds.weather.delete_lag_s
            return (
                (line.cloud, line.account) == (self.name, self.key_id) and line.listed_from <= self.clock.t and recent
            )

        def listing():
            found = [(line, self.clouds.misreports(line)) for line in self.clouds.ledger if listed(line)]
            return [self._pod(line, bool(fault)) for line, fault in found if fault != "missing" or not line.jobs]

        return self._ask(listing)

    def logs(self, pod_id):
        return "the host's log"

    def rename(self, pod_id, name):
        self._ask(lambda: (line := self._visible(pod_id, touch=True)) and setattr(line, "name", name))

    def terminate(self, pod_id):
        def delete():
            if self.clouds.refusing():
                raise Unanswered("503")
            if line := self._visible(pod_id, touch=True):
                self.clouds.end(line, self.clock.running.name)

        self.clouds.ledger[int(pod_id) - 1].deleting = True
        self._ask(delete, lie=True)

    def _ask(self, effect, lie=False):
        dates = []
        try:
            return self.clouds.request(lambda: dates.append(self.clock.t) or effect(), lie)
        except Unanswered:
            dates.clear()
            raise
        finally:
            for date in dates:  # the reply's Date header, which is stale if the laptop slept on it
                self.skew_s = date - self.clock.now()

    def _visible(self, pod_id, touch=False):
        line = self.clouds.ledger[int(pod_id) - 1]
        line.touched |= touch
        return line if (line.cloud, line.account, line.ended) == (self.name, self.key_id, None) else None

    def _pod(self, line, offline=False):
        up = self.clock.t >= line.boots_at and not line.stopped
        return Pod(
            id=line.id,
            name=line.name,
            state="stopped" if line.stopped or offline else "running",
            usd_per_hour=line.usd_per_hour,
            created=line.created,
            addresses=(Address("pod", int(line.id)),) if up else (),
        )
