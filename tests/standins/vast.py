"""Vast.ai's REST API, as its SDK speaks it."""

import getpass
import itertools
import operator

from tests.standins.cloud import StandIn, sold
from tests.standins.server import Reply

# The cheapest host's USD an hour, for the cards that tests count on.
PRICES = {"rtx3060": 0.06, "rtx3090": 0.17, "rtx4090": 0.32, "rtx5090": 0.48, "a100": 1.05, "h100": 2.20}
HOSTS = 5  # of each card; the dearest two are data centres, and the last is a whole machine
TESTS = {"eq": operator.eq, "gte": operator.ge, "lte": operator.le, "in": lambda fact, among: fact in among}
NOT_FILTERS = ("type", "order", "limit", "allocated_storage")
INTERVALS_S = {"create": 4.5, "delete": 3.0, "get": 2.0, "list": 1.0}  # as documented, per caller
LIMITS = {"command": 4096, "label": 256}


def failure(status, msg, error="server_error"):
    return Reply(status, {"success": False, "error": error, "msg": msg})


def too_frequent(interval_s):
    return Reply(
        429, f"API requests too frequent endpoint threshold={interval_s}".encode(), {"Content-Type": "text/plain"}
    )


class VastStandIn(StandIn):
    name = "vast"
    ROUTES = {
        "offers": "POST /api/v0/bundles/",
        "create": r"PUT /api/v0/asks/(\d+)/",
        "list": "GET /api/v1/instances/",
        "get": r"GET /api/v0/instances/(\d+)/",
        "delete": r"DELETE /api/v0/instances/(\d+)/",
        "rename": r"PUT /api/v0/instances/(\d+)/",  # the same route stops an instance
        "authorize": r"POST /api/v0/instances/(\d+)/ssh/",
        "logs": r"PUT /api/v0/instances/request_logs/(\d+)/",
        "download": r"GET /logs/(\d+)-(\w+)\.log",
        "account": "GET /api/v0/users/current/",
    }
    POD_MAY = ("get", "delete", "rename")
    RESTART_WIPES = False
    SPOILT = {
        "429": too_frequent(1.0),
        "lie": Reply(200, {"success": True}),
        "false": Reply(200, {"success": False, "msg": "try again later"}),
    }
    error = staticmethod(failure)

    def __init__(self, **options):
        ids = itertools.count(31200001)
        prices = {card.name: (card, PRICES.get(card.name, round(price * 0.9, 3))) for card, price in sold("vast")}
        shapes = [(name, rank, 1) for name in dict.fromkeys([*PRICES, *prices]) for rank in range(HOSTS)]
        shapes += [(name, rank, count) for name in prices for count in (2, 4, 8) for rank in (0, HOSTS - 1)]
        self.hosts = [_host(next(ids), *prices[name], rank, count) for name, rank, count in shapes]
        self.cards = {host["id"]: prices[name][0] for host, (name, *_) in zip(self.hosts, shapes, strict=True)}
        self.spend_limited = False  # as a new account is
        self.filters_work = True  # False: a search returns every host
        self.paced = False  # True: requests that come closer together than INTERVALS_S get a 429
        self._last = {}
        super().__init__(**options)

    def env(self):
        return {"VAST_URL": self.url, "VAST_API_KEY": self.key}

    def bad_key(self, operation):
        return failure(404 if operation != "list" else 401, "Invalid user key", "auth_error")

    def on_offers(self, request):
        query = request.json
        filters = {name: tests for name, tests in query.items() if name not in NOT_FILTERS and self.filters_work}
        rows = []
        card = filters.get("gpu_name", {}).get("eq")
        for host in (each for each in self.hosts if card in (None, each["gpu_name"]) and self._free(each)):
            facts = host | {"verified": host["verification"] == "verified", "datacenter": host["hosting_type"] > 0}
            facts["geolocation"] = host["geolocation"][-2:]
            if all(TESTS[test](facts[name], to) for name, tests in filters.items() for test, to in tests.items()):
                rows.append(host | {"dph_total": _rate(host, query["allocated_storage"])})
        [(column, direction)] = query["order"]
        rows.sort(key=operator.itemgetter(column), reverse=direction == "desc")
        return Reply(200, {"offers": rows[: query["limit"]]})

    def on_create(self, request, offer_id):
        body = request.json
        texts = {"command": "".join([body["onstart"], *body.get("args", [])]), "label": body["label"]}
        too_long = [name for name, limit in LIMITS.items() if len(texts[name]) > limit]
        too_long += [name for name, value in body["env"].items() if len(name) + len(value) > 256]
        if too_long or body["disk"] < 8:
            return failure(400, f"error 400/3467: Invalid args: {too_long or 'disk'}", "invalid_args")
        if not self.credit:
            return failure(400, "Your account lacks credit; see the billing page.", "insufficient_credit")
        if self.spend_limited:
            return failure(400, "error 400/3471: spend_rate_limit", "invalid_args")
        host = next((host for host in self.hosts if host["id"] == int(offer_id) and self._free(host)), None)
        if not host:
            return failure(404, f"error 404/3603: no_such_ask Instance type by id {offer_id} is gone.", "invalid_args")
        self._taken = host
        rate, card = _rate(host, body["disk"]), self.cards.get(host["id"])
        rental = self._rent(request, body["label"], rate, card, host["num_gpus"])
        return Reply(200, {"success": True, "new_contract": int(rental.id), "instance_api_key": rental.key})

    def on_get(self, request, pod_id):
        rental = self._visible(request, pod_id)
        return Reply(200, {"instances": rental and self._row(rental)})

    def on_list(self, request):
        listed = self._listed(request)
        rest = [rental for rental in listed if rental.id > request.query.get("after_token", "")]
        page = rest[: min(int(request.query.get("limit", 25)), self.page_size or 25)]
        token = page[-1].id if len(page) < len(rest) else None
        rows = [self._row(rental) for rental in page]
        return Reply(200, {"success": True, "instances": rows, "next_token": token, "total_instances": len(listed)})

    def on_delete(self, request, pod_id):
        return self._change(request, pod_id, "delete", lambda rental: self.end(rental, request.by))

    def on_rename(self, request, pod_id):
        if request.json.get("state") == "stopped":
            return self._change(request, pod_id, "stop", self.stop)
        return self._change(request, pod_id, "rename", lambda rental: setattr(rental, "name", request.json["label"]))

    def on_authorize(self, request, pod_id):
        key, rental = request.json["ssh_key"], self._visible(request, pod_id)
        if rental and rental.request.get("attached") == key:
            return Reply(200, {"success": False, "msg": "SSH key already associated with instance."})

        def attach(rental):
            rental.request["attached"] = key
            if rental.container:
                rental.container.authorize(key)

        return self._change(request, pod_id, "authorize", attach)

    def on_logs(self, request, pod_id):
        if not self._visible(request, pod_id):
            return failure(404, "Invalid instance id.", "invalid_id")
        source = "daemon" if request.json.get("daemon_logs") else "container"
        return Reply(200, {"success": True, "result_url": f"{self.url}/logs/{pod_id}-{source}.log"})

    def on_download(self, request, pod_id, source):
        if request.key:
            self.violations.append("a key was sent to the log's storage address")
        daemon, *container = self._host_log(self.find(pod_id))
        text = daemon if source == "daemon" else "\n".join(container)
        return Reply(200, text.encode(), {"Content-Type": "text/plain"})

    def on_account(self, request):
        return Reply(200, {"id": int(request.account), "api_key": request.key})

    def _answer(self, operation, request, own, arguments):
        interval_s, caller = INTERVALS_S.get(operation, 0), (operation, request.key)
        if self.paced and self.clock() < self._last.get(caller, -interval_s) + interval_s:
            return too_frequent(interval_s)
        self._last[caller] = self.clock()
        if operation == "offers" and not request.key:
            return self.on_offers(request)
        return super()._answer(operation, request, own, arguments)

    def _change(self, request, pod_id, change, apply):
        if not (rental := self._visible(request, pod_id, change)):
            return failure(404, f"Instance {pod_id} not found.", "no_such_instance")
        apply(rental)
        return Reply(200, {"success": True})

    def _free(self, host):
        rented = any(rental.request.get("host") is host for rental in self.billing())
        return not rented and self.stock["secure" if host["hosting_type"] else "community"]

    def _start(self, rental):
        env = {**rental.request["env"], "CONTAINER_ID": rental.id, "CONTAINER_API_KEY": rental.key, **self.pod_env}
        env = {name: value for name, value in env.items() if not name.startswith("-p ")}
        if rental.request["runtype"] == "args":
            rental.container.start([rental.request["onstart"], *rental.request["args"]], env)
        elif rental.flaw != "launcher":
            rental.container.start(["bash", "-c", rental.request["onstart"]], env, own_sshd=True)

    def _place(self, rental):
        rental.request["host"] = self._taken
        rental.waived_usd_per_hour = self._taken["dph_base"] * self.price_factor

    def _row(self, rental):
        intent = "stopped" if rental.stopped else "running"
        host = rental.request.get("host", {})
        row = {
            **{name: host.get(name) for name in ("machine_id", "host_id", "gpu_frac", "geolocation", "gpu_name")},
            "id": int(rental.id),
            "label": rental.name,
            "actual_status": intent if rental.boots or rental.stopped else "loading",
            **dict.fromkeys(("cur_state", "intended_status", "next_state"), intent),
            "status_msg": None if rental.boots else f"{self._pull_progress(rental)}\n",
            "image_runtype": rental.request.get("runtype"),
            "dph_base": rental.waived_usd_per_hour,
            "start_date": rental.created if rental.boots else None,
            "extra_env": list(map(list, rental.request.get("env", {}).items())),
            "dph_total": rental.usd_per_hour,
            **{name: host.get(name) for name in ("inet_up_cost", "inet_down_cost")},
            "inet_up_billed": rental.gb_up * 1e9 / 1024 or None,
            "inet_down_billed": rental.gb_down * 1e9 / 1024 or None,
            "public_ipaddr": "127.0.0.1\n",
            "ssh_user": getpass.getuser(),  # not Vast.ai's: a server that is not root cannot serve root's login
            "ssh_host": "localhost",
            "ssh_port": self._port(rental),
        }
        if row["actual_status"] == "running" and self.direct_ports and rental.flaw != "no address":
            opened = [name.rpartition(":")[2] for name in rental.request.get("env", {}) if name.startswith("-p ")]
            mapping = [{"HostIp": "0.0.0.0", "HostPort": str(self._port(rental))}]
            row["ports"] = {f"{port}/tcp": mapping for port in (opened if row["image_runtype"] == "args" else [22])}
        return row


def _rate(host, disk_gb):
    return host["dph_base"] + disk_gb * host["storage_cost"] / 720


def _host(offer_id, card, price, rank, count=1):
    return {
        "id": offer_id,
        "machine_id": offer_id - 31160000,
        "host_id": 9120 + rank,
        "gpu_name": card.sold_on["vast"].id,
        "num_gpus": count,
        "gpu_ram": int(card.memory_gb * 1019),
        "gpu_frac": 1.0 if rank == HOSTS - 1 else 0.25,
        "gpu_max_power": card.sheet.watts or 350,
        "compute_cap": 860,
        "cuda_max_good": 13.0,
        "driver_version": "570.133.07",
        "verification": "verified",
        "hosting_type": int(rank >= HOSTS - 2),
        "reliability": 0.994,
        "direct_port_count": 48,
        "disk_space": 310.5,
        "dph_base": round(count * price * (1 + rank / 20), 4),
        "storage_cost": 0.18,
        "inet_down": 850.0,
        "inet_up_cost": 0.002,
        "inet_down_cost": 0.002,
        "duration": 2100000.0,
        "geolocation": "Norway, NO" if rank % 2 == 0 else "Texas, US",
        "rentable": True,
        "rented": False,
        "external": False,
    }
