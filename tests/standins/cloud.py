"""What the two stand-ins share: accounts, pods, a billing ledger and injected faults."""

import itertools
import math
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from gpubench.infra.config.cards import Card, load_cards
from tests.standins import gpu
from tests.standins.container import Container
from tests.standins.server import Reply, Server

PAGE = b"<!DOCTYPE html><html><title>Attention Required! | Cloudflare</title>error code: 1010</html>"
FAULTS = {
    "lost": "takes effect, and the reply is lost",
    "dropped": "no effect, and no reply",
    "hang": "no effect, and no reply while the stand-in lives",
    "429": "rate limited",
    "500": "no effect",
    "503": "no effect",
    "late-500": "takes effect, then answers 500",
    "html": "Cloudflare's 403 page",
    "html-200": "a captive portal's page",
    "forbidden": "the API's own 403",
    "lie": "a delete that answers success and does nothing",
    "false": "Vast.ai only: 200 with success false",
    "leftover": "Vast.ai only: a create that fails and leaves a stopped instance",
}
# What can be wrong with a host. Admission finds those of the first group, and passes a power cap.
FLAWS = {
    "cuda": "CUDA does not start",
    "wrong card": "another model",
    "ecc": "uncorrected memory errors",
    "busy": "a neighbour on the GPU",
    "small disk": "less disk than was rented",
    "missing gpu": "one GPU too few",
    "power cap": "a lowered power limit",
    #
    "no login": "listed as running, and nothing answers on its port",
    "no address": "running, without a public port",
    "stuck pull": "its pull never advances",
    "slow pull": "its pull advances, and takes SLOW_PULL_S",
    "launcher": "Vast.ai only: in SSH mode, it is listed as running and never runs `onstart`",
}
SLOW_PULL_S = 900.0


@dataclass
class Rental:
    """A line of the ledger. It bills from `created` until `ended`, booted or not, stopped or not."""

    id: str
    name: str
    account: str
    usd_per_hour: float
    created: float
    request: dict = field(default_factory=dict)  # the body of its create
    key: str = field(default_factory=lambda: f"scoped-{secrets.token_hex(8)}")
    boots: bool = True  # False until its pull has ended
    pull_s: float = math.inf
    waived_usd_per_hour: float = 0.0  # during it
    flaw: str | None = None
    card: Card | None = None
    gpu_count: int = 1
    stopped: bool = False
    gb_up: float = 0.0
    gb_down: float = 0.0
    traffic_usd: float = 0.0
    ended: float | None = None
    ended_by: str | None = None  # "account", "pod" (its watchdog), "graphql" or "host"
    touched: list = field(default_factory=list)  # every change that was asked of it
    container: Container | None = None

    def usd(self, until):
        waived = self.waived_usd_per_hour * min(until - self.created, self.pull_s)
        return self.traffic_usd + (self.usd_per_hour * (until - self.created) - waived) / 3600

    @property
    def folder(self):
        """The pod's ~/.gpubench-pod/<tag>."""
        return self.container.home / ".gpubench-pod" / self.request["env"]["GPUBENCH_TAG"]


def sold(cloud):
    """Each card that the cloud rents out, with a made-up price where it has no list price."""
    for card in load_cards().values():
        if card.on(cloud):
            known = [price for each in card.sold_on.values() for price in (each.community, each.secure) if price]
            yield card, min(known, default=round(card.memory_gb / 70, 2))


class StandIn(Server):
    """With `real_pods`, a pod runs the start command and environment that its create carried."""

    def __init__(self, real_pods=True, clock=time.time, tls=None):
        self.real_pods = real_pods
        self.key = f"account-key-{secrets.token_hex(12)}"
        self.other_key = f"account-key-{secrets.token_hex(12)}"
        self.accounts = {self.key: "1001", self.other_key: "1002"}  # add an entry to rotate a key
        self.ledger = []
        self.requests = []  # (operation, Request); a pod's own are "pod-get", "pod-delete" and so on
        self.before, self.after = {}, {}  # operation: a function called around it, as for killing the client

        self.stock = {"community": True, "secure": True}
        self.credit = True
        self.price_factor = 1.0  # the billed rate over the quoted one
        self.never_boot = 0  # so many of the next hosts never start their container
        self.flaws = []  # those of the next hosts; None is a good one
        self.flaw_of = lambda rental: None  # asked once that list is empty
        self.pull_s = 0.0
        self.direct_ports = True
        self.list_lag_s = 0.0  # a new pod is missing from listings for so long
        self.delete_lag_s = 0.0  # an ended pod stays in them for so long
        self.page_size = None
        self.watchdog = True  # False: pods' own keys are refused, which turns that layer off
        self.pod_env = {"TICK_S": "0.5"}
        self.new_container = Container
        self.prepare = lambda container: None  # called before a container first starts

        self._faults = defaultdict(list)
        self._ids = itertools.count(28004711)
        self._lock = threading.RLock()
        self._folder = Path(tempfile.mkdtemp(prefix="standin-"))
        super().__init__(clock, tls)

    def fail(self, operation, how, times=1):
        """Spoil the next requests, or with `times=None` all. "*" is every operation made with an account's key."""
        assert how in FAULTS and operation.removeprefix("pod-") in {"*", *self.ROUTES}, (operation, how)
        self._faults[operation].append([how, math.inf if times is None else times])

    def heal(self):
        self._faults.clear()

    def billing(self):
        return [rental for rental in self.ledger if rental.ended is None]

    def spent_usd(self, rentals=None):
        now = self.clock()
        return sum(each.usd(each.ended or now) for each in rentals or self.ledger)

    def move(self, rental, gb_up=0.0, gb_down=0.0):
        """The pod sends and receives so much more. The cloud's counters and the container's own both show it."""
        host = rental.request.get("host", {})
        rental.gb_up += gb_up
        rental.gb_down += gb_down
        rental.traffic_usd += gb_up * host.get("inet_up_cost", 0) + gb_down * host.get("inet_down_cost", 0)
        if rental.container:
            rental.container.count_traffic(int(gb_down * 1e9), int(gb_up * 1e9))

    def count(self, operation):
        return sum(seen == operation for seen, _ in self.requests)

    def find(self, pod_id):
        return next((rental for rental in self.ledger if rental.id == str(pod_id)), None)

    def plant(self, name, key=None, usd_per_hour=0.5, age_s=0.0):
        """A pod without a container that someone else made, in our account unless `key` names another."""
        rental = Rental(self._new_id(), name, self.accounts[key or self.key], usd_per_hour, self.clock() - age_s)
        self.ledger.append(rental)
        return rental

    def end(self, rental, by="host"):
        with self._lock:
            if rental.ended is None:
                self.stop(rental)
                rental.ended, rental.ended_by = self.clock(), by

    def stop(self, rental):
        with self._lock:
            rental.stopped = True
            if rental.container:
                rental.container.stop()

    def restart(self, rental, wipe=None):
        """The container restarts. By default the disk survives where the real cloud's would."""
        with self._lock:
            rental.container.stop()
            if self.RESTART_WIPES if wipe is None else wipe:
                rental.container.wipe()
            self._start(rental)

    def close(self):
        super().close()
        with self._lock:
            for rental in self.ledger:
                if rental.container:
                    rental.container.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def handle(self, request):
        operation, arguments = self._route(request)
        if not operation:
            self.violations.append(f"no such route: {request.method} {request.path}")
            return self.error(404, "no such route")
        own = next((rental for rental in self.ledger if rental.key == request.key), None)
        label = f"pod-{operation}" if own else operation
        with self._lock:
            self.requests.append((label, request))
            fault = self._next_fault(label) or (None if own else self._next_fault("*"))
        self.before.get(label, lambda: None)()
        if fault == "hang":
            self.closing.wait(600)
        if fault in ("hang", "dropped") or self.closing.is_set():
            return None
        if fault and fault not in ("lost", "late-500", "leftover"):
            return self._spoilt(fault)
        with self._lock:
            self._finish_pulls()
            reply = self._answer(operation, request, own, arguments)
            if fault == "leftover":
                self.stop(self.ledger[-1])
                reply.body["success"] = False
        self.after.get(label, lambda: None)()
        return {"lost": None, "late-500": self.error(500, "upstream error")}.get(fault, reply)

    def _answer(self, operation, request, own, arguments):
        if own and not (self.watchdog and operation in self.POD_MAY and arguments in ((), (own.id,))):
            return self.error(403, "this key may not do that")
        if not own and request.key not in self.accounts and operation != "download":
            return self.bad_key(operation)
        request.account = own.account if own else self.accounts.get(request.key)
        request.by = "pod" if own else "account"
        return getattr(self, f"on_{operation}")(request, *arguments)

    def _spoilt(self, fault):
        if fault in ("html", "html-200"):
            return Reply(403 if fault == "html" else 200, PAGE, {"Content-Type": "text/html"})
        if fault in ("500", "503", "forbidden"):
            return self.error(403, "not allowed") if fault == "forbidden" else self.error(int(fault), "upstream error")
        return self.SPOILT[fault]

    def _route(self, request):
        for operation, pattern in self.ROUTES.items():
            if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                return operation, match.groups()
        return None, ()

    def _next_fault(self, label):
        for fault in self._faults[label]:
            if fault[1] > 0:
                fault[1] -= 1
                return fault[0]
        return None

    def _new_id(self):
        return str(next(self._ids))

    def _rent(self, request, name, quoted, card=None, gpu_count=1):
        rate, now = quoted * self.price_factor, self.clock()
        rental = Rental(self._new_id(), name, request.account, rate, now, request.json, boots=False)
        rental.card, rental.gpu_count = card, gpu_count
        self._place(rental)
        rental.flaw = self.flaws.pop(0) if self.flaws else self.flaw_of(rental)
        assert rental.flaw in (None, *FLAWS), rental.flaw
        pull_s = {"stuck pull": math.inf, "slow pull": SLOW_PULL_S}.get(rental.flaw, self.pull_s)
        rental.pull_s = math.inf if self.never_boot else pull_s
        self.never_boot = max(0, self.never_boot - 1)
        self.ledger.append(rental)
        self._finish_pulls()
        return rental

    def _place(self, rental):
        """Put a new rental on its host."""

    def _finish_pulls(self):
        for rental in self.ledger:
            if not (rental.boots or rental.stopped) and self.clock() >= rental.created + rental.pull_s:
                rental.boots = True
                if self.real_pods and rental.flaw != "no login":
                    rental.container = self.new_container(self._folder / rental.id)
                    gpu.install(rental)
                    self.prepare(rental.container)
                    self._start(rental)

    def _visible(self, request, pod_id, change=None):
        rental = self.find(pod_id)
        if rental and change:
            rental.touched.append(change)
        return rental if rental and rental.account == request.account and rental.ended is None else None

    def _listed(self, request):
        now = self.clock()
        return [
            rental
            for rental in self.ledger
            if rental.account == request.account
            and now >= rental.created + self.list_lag_s
            and (rental.ended is None or now < rental.ended + self.delete_lag_s)
        ]

    def _port(self, rental):
        """Without a container it is the stand-in's own, so that nothing else on this machine is ever dialled."""
        return rental.container.port if rental.container and rental.container.port else self._http.server_port

    def _pull_progress(self, rental):
        layer = int((self.clock() - rental.created) // 30) if rental.pull_s < math.inf else None
        return "Pulling from nvidia/cuda" if layer is None else f"{layer:012x}: Pull complete"

    def _host_log(self, rental):
        if not rental.boots and rental.pull_s < math.inf:
            return [self._pull_progress(rental)]
        if not rental.boots:
            return ["nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.8"]
        return ["start container", *(rental.container.log().splitlines() if rental.container else [])]
