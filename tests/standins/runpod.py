"""RunPod's REST v2, and the little of GraphQL that we use. Given the OpenAPI file, both sides are held to it."""

import datetime
import functools
import getpass
import json
import re
from http import HTTPStatus

from tests.standins.cloud import PAGE, StandIn, sold
from tests.standins.server import Reply

PROBLEM = {"Content-Type": "application/problem+json"}
# id: (memory, community price, secure price), for the cards that tests count on.
# The MI300X shows a price for a tier that does not have it.
GPUS = {
    "NVIDIA GeForce RTX 3090": (24, 0.22, 0.50),
    "NVIDIA GeForce RTX 4090": (24, 0.34, 0.74),
    "NVIDIA GeForce RTX 5090": (32, 0.69, 0.99),
    "NVIDIA A100-SXM4-80GB": (80, 1.39, 1.79),
    "NVIDIA H100 80GB HBM3": (80, 2.69, 3.49),
    "AMD Instinct MI300X OAM": (192, 0.5, 2.39),
}
DATA_CENTRES = {"EU-RO-1": "RO", "US-TX-3": "US"}
MOST_GPUS = {"secure": 8, "community": 4}
DISK_USD_PER_GB_HOUR = 0.10 / 720
SPEC_PATHS = {
    "offers": "/v2/catalog/gpus/{id}",
    "prices": "/v2/catalog/gpus",
    "create": "/v2/pods",
    "list": "/v2/pods",
    "get": "/v2/pods/{id}",
    "delete": "/v2/pods/{id}",
    "logs": "/v2/pods/{id}/logs",
    "stop": "/v2/pods/{id}/action",
}


def problem(status, detail, **headers):
    return Reply(status, {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}, PROBLEM | headers)


class RunPodStandIn(StandIn):
    name = "runpod"
    ROUTES = {
        "offers": "GET /v2/catalog/gpus/(.+)",
        "prices": "GET /v2/catalog/gpus",
        "create": "POST /v2/pods",
        "list": "GET /v2/pods",
        "get": "GET /v2/pods/([^/]+)",
        "delete": "DELETE /v2/pods/([^/]+)",
        "logs": "GET /v2/pods/([^/]+)/logs",
        "stop": "POST /v2/pods/([^/]+)/action",
        "graphql": "POST /graphql",
    }
    POD_MAY = ("get", "delete", "stop", "graphql")
    RESTART_WIPES = True
    SPOILT = {"429": problem(429, "rate limit exceeded", **{"Retry-After": "1"}), "lie": Reply(204)}
    error = staticmethod(problem)

    def __init__(self, openapi=None, **options):
        self.spec = _load(openapi) if openapi else None
        self.cards = {card.sold_on["runpod"].id: card for card, _ in sold("runpod")}
        self.gpus = {
            card.sold_on["runpod"].id: (int(card.memory_gb), price, round(price * 1.3, 2))
            for card, price in sold("runpod")
        } | GPUS
        self.keeps_region = True  # False: `dataCenterIds` is only a wish
        self.graphql_retired = False
        super().__init__(**options)

    def env(self):
        return {"RUNPOD_API_BASE_URL": self.url, "RUNPOD_API_KEY": self.key}

    def bad_key(self, operation):
        return problem(401, "invalid API key")

    def handle(self, request):
        if request.headers.get("User-Agent", "Python-urllib").startswith("Python-urllib"):
            return Reply(403, PAGE)
        path = SPEC_PATHS.get(self._route(request)[0])
        if not (self.spec and path):
            return super().handle(request)
        contract = self.spec["paths"][path][request.method.lower()]
        if errors := self._request_errors(contract, request):
            self.violations += errors
            return problem(422, "; ".join(errors))
        reply = super().handle(request)
        if reply and not isinstance(reply.body, bytes):
            documented = self._resolved(contract["responses"].get(str(reply.status), contract["responses"]["default"]))
            media = documented["content"][reply.headers.get("Content-Type", "application/json")]
            self.violations += self._errors(media["schema"], reply.body)
        return reply

    def on_offers(self, request, gpu_id):
        if ("include" in request.query) != ("product" in request.query):
            return problem(400, "include=AVAILABILITY requires product")
        if gpu_id not in self.gpus:
            return problem(404, "GPU type not found")
        memory, community, secure = self.gpus[gpu_id]
        body = {
            "id": gpu_id,
            "name": gpu_id,
            "pool": None,
            "manufacturer": gpu_id.split()[0],
            "memory": memory,
            "secure": True,
            "community": not gpu_id.startswith("AMD"),
            "price": {"secure": secure, "community": community},
            "maxCount": MOST_GPUS,
        }
        if "include" in request.query:
            countries = request.query.get("countryCodes", ",".join(DATA_CENTRES.values())).split(",")
            places = [name for name, country in DATA_CENTRES.items() if country in countries]
            body["availability"] = "HIGH" if places and self._in_stock(gpu_id, request.query) else "NONE"
            if body["availability"] != "NONE" and request.query.get("cloud") != "COMMUNITY":
                body["dataCenters"] = [{"id": name, "name": name, "availability": "HIGH"} for name in places]
        return Reply(200, body)

    def on_prices(self, request):
        return Reply(200, {"gpus": [self.on_offers(request, gpu_id).body for gpu_id in self.gpus]})

    def on_create(self, request):
        body = request.json
        gpu_id = body["gpu"]["id"]
        if len(body["env"]) > 50 or gpu_id not in self.gpus:
            return problem(400, "invalid pod configuration")
        if not self.credit:
            return problem(402, "Your account balance is too low to rent a pod.")
        if not self._in_stock(gpu_id, body | body["gpu"]):
            return problem(400, "There are no longer any instances available with the requested specifications.")
        price, count = self.gpus[gpu_id][1 if body.get("cloud") == "COMMUNITY" else 2], body["gpu"]["count"]
        rental = self._rent(request, body["name"], price * count, self.cards.get(gpu_id), count)
        rental.usd_per_hour += body["disk"] * DISK_USD_PER_GB_HOUR
        return Reply(201, self._row(rental) | {"status": "PROVISIONING"})

    def on_get(self, request, pod_id):
        if not (rental := self._visible(request, pod_id)):
            return problem(404, "pod not found")
        row = self._row(rental)
        if rental.boots and not rental.stopped:
            row["runtime"] = {"uptime": int(self.clock() - rental.created - (rental.pull_s if rental.request else 0))}
        public = (self.direct_ports or row["cloud"] == "SECURE") and rental.flaw != "no address"
        if rental.boots and not rental.stopped and public:
            direct = {"host": "127.0.0.1", "port": self._port(rental), "username": getpass.getuser(), "command": "ssh"}
            row["ssh"]["direct"] = direct
        return Reply(200, row)

    def on_list(self, request):
        rentals = [each for each in self._listed(request) if each.id > request.query.get("cursor", "")]
        page = rentals[: self.page_size]
        body = {"pods": [self._row(rental) for rental in page]}
        if self.page_size:
            more = len(page) < len(rentals)
            body["pagination"] = {"hasNextPage": more, "nextCursor": page[-1].id if more else None}
        return Reply(200, body)

    def on_delete(self, request, pod_id):
        if not (rental := self._visible(request, pod_id, "delete")):
            return problem(404, "pod not found")
        self.end(rental, request.by)
        return Reply(204)

    def on_stop(self, request, pod_id):
        if not (rental := self._visible(request, pod_id, request.json["action"])):
            return problem(404, "pod not found")
        self.stop(rental)
        return Reply(200, self._row(rental))

    def on_logs(self, request, pod_id):
        if not (rental := self._visible(request, pod_id)):
            return problem(404, "pod not found")
        events = [{"ts": _stamp(rental.created), "source": "system", "line": line} for line in self._host_log(rental)]
        stream = "".join(f"id: {event['ts']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return Reply(200, stream.encode(), {"Content-Type": "text/event-stream"}, endless=True)

    def on_graphql(self, request):
        if self.graphql_retired:
            return Reply(410, {"message": "This API has been retired."})
        if "myself" in request.json["query"]:
            return Reply(200, {"data": {"myself": {"id": f"user_{request.account}"}}})
        pod_id = re.search(r'podTerminate\(input: ?{ ?podId: ?"(\w+)"', request.json["query"])[1]
        if not (rental := self._visible(request, pod_id, "graphql")):
            return Reply(200, {"errors": [{"message": "pod not found to terminate"}]})
        self.end(rental, "pod" if request.by == "pod" else "graphql")
        return Reply(200, {"data": {"podTerminate": None}})

    def _in_stock(self, gpu_id, wanted):
        tier = wanted.get("cloud", "SECURE").lower()
        if gpu_id.startswith("AMD") and (tier == "community" or "minCudaVersion" in wanted):
            return False
        return self.stock[tier] and int(wanted.get("count", 1)) <= MOST_GPUS[tier]

    def _new_id(self):
        return f"pod{super()._new_id()}"

    def _start(self, rental):
        args = json.loads(rental.request["args"])
        env = {**rental.request["env"], "RUNPOD_POD_ID": rental.id, "RUNPOD_API_KEY": rental.key, **self.pod_env}
        rental.container.start(args["entrypoint"] + args["cmd"], env)

    def _row(self, rental):
        """As in a listing: RUNNING whether or not the container ever started, and with no address."""
        asked = rental.request
        places = (self.keeps_region and asked.get("dataCenterIds")) or list(DATA_CENTRES)
        return {
            "id": rental.id,
            "name": rental.name,
            "status": "EXITED" if rental.stopped else "RUNNING",
            "actions": ["terminate"],
            "image": asked.get("image", "ubuntu"),
            "args": asked.get("args", ""),
            "disk": asked.get("disk", 20),
            "mounts": {},
            "ports": asked.get("ports", []),
            "env": asked.get("env", {}),
            "registry": None,
            "template": None,
            "locked": False,
            "globalNetworking": {"enabled": False},
            "cloud": asked.get("cloud", "SECURE"),
            "dataCenterId": places[0] if rental.boots else None,
            "cudaVersion": "12.8",
            "cost": 0 if rental.stopped else rental.usd_per_hour - asked.get("disk", 20) * DISK_USD_PER_GB_HOUR,
            "ssh": {"proxy": None, "direct": None},
            "runtime": None,
            "createdAt": _stamp(rental.created),
            "startedAt": None,
        }

    def _request_errors(self, contract, request):
        parameters = {each["name"]: each["schema"] for each in map(self._resolved, contract.get("parameters", []))}
        parameters["cursor"] = {"type": "string"}  # paging is newer than the file
        errors = [f"unknown parameter {name}" for name in request.query if name not in parameters]
        for name, text in request.query.items():
            kind = self._resolved(parameters.get(name, {})).get("type")
            value = int(text) if kind == "integer" else text.split(",") if kind == "array" else text
            errors += self._errors(parameters.get(name, {}), value)
        if "requestBody" in contract:
            errors += self._errors(contract["requestBody"]["content"]["application/json"]["schema"], request.json)
        return errors

    def _resolved(self, node):
        return functools.reduce(dict.get, node["$ref"].split("/")[1:], self.spec) if "$ref" in node else node

    def _errors(self, schema, value):
        import jsonschema  # a `dev` package, which the stand-ins need only where the schema is at hand

        validator = jsonschema.Draft202012Validator({**schema, "components": self.spec["components"]})
        return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(value)]


@functools.cache
def _load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _stamp(epoch):
    return datetime.datetime.fromtimestamp(epoch, datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
