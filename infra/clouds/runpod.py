"""RunPod, through REST v2."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import msgspec
import tomli

from gpubench.infra.clouds import boot, http, runpod_offers
from gpubench.infra.clouds.base import (
    BadKey,
    CloudError,
    Need,
    NoCredit,
    NoStock,
    Offer,
    Pod,
    PodSpec,
    Price,
    State,
    Unanswered,
    Vendor,
)
from gpubench.infra.clouds.http import amount, dig
from gpubench.infra.clouds.keys import Keys
from gpubench.infra.clouds.list_prices import DISK_USD_PER_GB_HOUR
from gpubench.infra.clouds.runpod_cards import CARDS
from gpubench.infra.config.cards import Card

if TYPE_CHECKING:
    import requests

STATES: dict[str, State] = {"RUNNING": "running", "EXITED": "stopped", "ERROR": "dead"}
LOG_WAIT_S = 2.0  # the log is a stream that never ends
PORT_WAIT_S = 120  # a container that is older and has no public port is on a host without a public address
LOG_BYTES = 1 << 18
# In a process of its own, because importing the SDK takes seconds and takes over the root logger.
SDK_TERMINATE = "import runpod, sys; runpod.api_key = input(); runpod.terminate_pod(sys.argv[1])"
# For docker/start.sh. Stopping comes last, because a stopped pod can no longer delete itself.
ON_POD = r"""
key=$RUNPOD_API_KEY path=/v2/pods/$RUNPOD_POD_ID
end_pod() {
  ask DELETE "$path" {}
  ((asked > 1)) && ask POST /graphql '{"query":"mutation{podTerminate(input:{podId:\"'"$RUNPOD_POD_ID"'\"})}"}'
  ((asked > 4)) && ask POST "$path/action" '{"action":"stop"}'
}
"""
IMAGE = "runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404"  # the one that hosts keep; it has sshd, curl and nvcc


class _Problem(msgspec.Struct):
    title: str
    detail: str = ""
    errors: Any = None


class _Row(msgspec.Struct, rename="camel"):
    """Only the id and the name have to be right: one odd pod must not make the account unlistable."""

    id: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]{1,100}\Z")]
    name: str
    status: Any = None
    cost: Any = None
    disk: Any = None
    ssh: Any = None
    runtime: Any = None
    created_at: Any = None
    data_center_id: Any = None
    cuda_version: Any = None


class _Pagination(msgspec.Struct, rename="camel"):
    has_next_page: bool
    next_cursor: str | None = None


class _Page(msgspec.Struct):
    pods: list[_Row]
    pagination: _Pagination | None = None  # only newer servers page


class RunPod:
    name = "runpod"
    can_rename = False  # editing a running pod resets it and wipes its disk

    def __init__(self) -> None:
        self._key, self._key_source = VENDOR.keys.find()
        self._wire = http.Wire("RunPod", self._key, VENDOR.address_variable, "https://api.runpod.io")
        if self._wire.url.endswith("/v2"):
            raise CloudError("RUNPOD_API_BASE_URL must not end in /v2.")
        self.key_id = self._wire.key_id
        self._deleted: set[str] = set()

    @property
    def skew_s(self) -> float:
        return self._wire.skew_s

    def account(self) -> str | None:
        """REST v2 does not tell, so this works only until GraphQL is retired."""
        try:
            reply = self._wire.request(
                "name the account", "POST", "/graphql", json={"query": "query { myself { id } }"}
            )
        except CloudError:
            return None
        return self._wire.text(dig(http.parsed(reply, dict), "data", "myself", "id")) or None

    def offers(self, need: Need) -> list[Offer]:
        if not (sold := need.card.on(self.name)):
            return []
        if need.whole_machine:
            raise NoStock("RunPod cannot promise a machine without neighbours, so wholeMachine needs Vast.ai.")
        if need.countries and need.tier == "community":
            raise NoStock("RunPod cannot place a Community pod in a `region`.")
        doing, path = f"price the {need.card.title}", f"/v2/catalog/gpus/{quote(sold.id, safe='')}"
        reply = self._call(doing, "GET", path, allow=(404,), params=runpod_offers.query(need))
        if reply.status_code == 404:
            raise NoStock(f"RunPod has no GPU with the id {sold.id!r}.")
        return runpod_offers.offers(self._wire.decode(doing, reply, runpod_offers.GpuType), sold.id, need, self._wire)

    def prices(self, cards: list[Card]) -> list[Price]:
        doing, found = "list its prices", []
        for tier in runpod_offers.TIERS:
            reply = self._call(doing, "GET", "/v2/catalog/gpus", params=runpod_offers.stock_query(tier))
            found += runpod_offers.prices(
                self._wire.decode(doing, reply, runpod_offers.Catalog), cards, tier, self._wire
            )
        return found

    def create(self, offer: Offer, spec: PodSpec) -> Pod:
        doing = "rent a pod"
        if spec.upload_key:
            self._wire.secrets.add(spec.upload_key)
        # No `mounts`: a volume would go on billing if the pod were only stopped.
        body = {
            "name": spec.name,
            "image": boot.image(spec.need, boot.Images(IMAGE, IMAGE)),
            "cloud": offer.tier.upper(),
            "gpu": {"id": offer.id, "count": spec.need.gpu_count, **runpod_offers.cuda_floor(spec.need)},
            **({"dataCenterIds": offer.locations} if offer.locations else {}),
            "disk": spec.need.disk_gb,
            "ports": ["22/tcp"],
            "startSsh": True,
            "env": {"PUBLIC_KEY": spec.public_key.strip(), **boot.environment(spec, offer, self._wire.url)},
            "args": json.dumps({"entrypoint": ["/bin/bash", "-c"], "cmd": [boot.command(ON_POD)]}),
        }
        reply = self._call(doing, "POST", "/v2/pods", allow=(400, 403), json=body)
        # No code tells a full data centre from a broken rule, or a closed pool from a read-only key.
        if reply.status_code == 400:
            raise NoStock(f"RunPod could not place a {offer.tier} pod: {self._reason(reply)}")
        if reply.status_code == 403:
            raise NoStock(f"The key in {self._key_source} may not rent this {offer.tier} pod: {self._reason(reply)}")
        return self._pod(self._wire.decode(doing, reply, _Row))

    def get(self, pod_id: str) -> Pod | None:
        doing = f"show pod {pod_id}"
        reply = self._call(doing, "GET", _path(pod_id), allow=(404,))
        if reply.status_code == 404:
            return None
        row = self._wire.decode(doing, reply, _Row)
        if row.status == "TERMINATED":
            return None
        pod = self._pod(row)
        # Not for listed rows, which can lack a runtime and an address that the pod has.
        if pod.state == "running" and not (pod.addresses or row.runtime):
            return msgspec.structs.replace(pod, state="starting", status="RUNNING, but its container has not started")
        if pod.state == "running" and not pod.addresses:
            hopeless = (amount(dig(row.runtime, "uptime")) or 0) > PORT_WAIT_S
            status = "RUNNING, with no public SSH port, which some Community hosts never give"
            return msgspec.structs.replace(pod, state="dead" if hopeless else "running", status=status)
        return pod

    def pods(self) -> list[Pod]:
        doing = "list the pods"
        found: dict[str, Pod] = {}
        cursors: list[str | None] = [None]
        while len(cursors) <= http.MAX_PAGES:
            page = self._wire.decode(doing, self._call(doing, "GET", "/v2/pods", params={"cursor": cursors[-1]}), _Page)
            found |= {row.id: self._pod(row) for row in page.pods if row.status != "TERMINATED"}
            if not page.pagination or not page.pagination.has_next_page:
                return list(found.values())
            if page.pagination.next_cursor in cursors:
                break
            cursors.append(page.pagination.next_cursor)
        raise self._wire.unanswered(doing, "its pages do not come to an end")

    def logs(self, pod_id: str) -> str:
        """Both sources: a failed pull is in the system's log, and a failed start script in the container's."""
        doing, path = "show the pod's log", f"{_path(pod_id)}/logs"
        try:
            with self._call(doing, "GET", path, params={"tail": 100}, stream=True) as reply:
                return self._wire.log(_log_lines(reply))
        except CloudError as error:
            return str(error)

    def rename(self, pod_id: str, name: str) -> None:
        raise CloudError("RunPod cannot rename a pod without resetting it.")

    def terminate(self, pod_id: str) -> None:
        try:
            reply = self._call(f"terminate pod {pod_id}", "DELETE", _path(pod_id), allow=(403, 404, 409, 410))
        except Unanswered:
            self._terminate_by_sdk(pod_id)
            raise
        if reply.status_code == 404:
            return
        # A pod that can be deleted twice was not deleted the first time.
        if not reply.ok or pod_id in self._deleted:
            self._terminate_by_sdk(pod_id)
        if not reply.ok:
            why = f"HTTP {reply.status_code}, {self._reason(reply)}; its older API was asked too"
            raise self._wire.unanswered(f"terminate pod {pod_id}", why)
        self._deleted.add(pod_id)

    def _terminate_by_sdk(self, pod_id: str) -> None:
        """The second route. The SDK reports success after most errors, so its outcome is not looked at."""
        with contextlib.suppress(subprocess.TimeoutExpired, OSError):
            subprocess.run(
                [sys.executable, "-I", "-c", SDK_TERMINATE, quote(pod_id, safe="")],
                input=self._key.encode(),
                env={**os.environ, "RUNPOD_API_BASE_URL": self._wire.url},
                capture_output=True,
                timeout=http.TIMEOUT_S,
            )

    def _call(
        self, doing: str, method: str, path: str, allow: tuple[int, ...] = (), **options: Any
    ) -> requests.Response:
        """A success, or a refusal by the API itself whose status is in `allow`."""
        reply = self._wire.request(doing, method, path, **options)
        if 200 <= reply.status_code < 300:
            return reply
        reason = self._reason(reply)
        self._wire.check_answered(doing, reply, reason)
        if reply.status_code == 402 or "balance is too low" in str(reason).lower():
            raise NoCredit(f"The RunPod account needs credit for at least an hour of this pod: {reason}")
        if reply.status_code in allow:
            return reply
        if reply.status_code in (401, 403):
            raise BadKey(f"RunPod refused the key in {self._key_source} when asked to {doing}: {reason}")
        raise CloudError(f"RunPod refused to {doing} (HTTP {reply.status_code}): {reason}")

    def _reason(self, reply: requests.Response) -> str | None:
        if not (problem := http.parsed(reply, _Problem)):
            return None
        return self._wire.text(f"{problem.detail or problem.title} {problem.errors or ''}")

    def _pod(self, row: _Row) -> Pod:
        cost, status = amount(row.cost), self._wire.text(row.status, 40)
        # The proxy address is of no use: it carries neither commands nor SFTP.
        direct = [dig(row.ssh, "direct", field) for field in ("host", "port", "username")]
        return Pod(
            id=row.id,
            name=self._wire.text(row.name),
            state=STATES.get(status, "starting"),
            status=status,
            usd_per_hour=cost and cost + (amount(row.disk) or 0) * DISK_USD_PER_GB_HOUR,
            created=_epoch(row.created_at),
            addresses=http.address(*direct),
            machine=self._wire.machine(location=row.data_center_id, cuda=row.cuda_version),
        )


def _config_keys(text: str) -> list[str]:
    """The Python SDK writes `api_key` under [default] or another profile; runpodctl writes `apikey` at the top."""
    config = {name.casefold(): value for name, value in tomli.loads(text).items()}
    in_use = dig(config, "default", "api_key") or config.get("apikey")
    return [
        str(key or "") for key in (in_use, config.get("apikey"), *(dig(config, name, "api_key") for name in config))
    ]


VENDOR = Vendor(
    open=RunPod,
    keys=Keys("RunPod", "RUNPOD_API_KEY", lambda: [Path.home() / ".runpod" / "config.toml"], _config_keys),
    pod_key_variable="RUNPOD_API_KEY",
    cards=CARDS,
    address_variable="RUNPOD_API_BASE_URL",
    last_resort=("community",),  # REST v2 cannot ask for a host with a public address
    prices=lambda cards: RunPod().prices(cards),
    public_prices=runpod_offers.public_prices,
)


def _path(pod_id: str) -> str:
    return f"/v2/pods/{quote(pod_id, safe='')}"


def _epoch(stamp: object) -> float | None:
    try:
        return msgspec.convert(stamp, Annotated[datetime.datetime, msgspec.Meta(tz=True)]).timestamp()  # type: ignore
    except ValueError:
        return None


def _log_lines(reply: requests.Response) -> list[str]:
    """What the event stream delivers within a moment."""
    received = bytearray()

    def read() -> None:
        with contextlib.suppress(Exception):  # however the stream ends, what came is kept
            for byte in reply.iter_content(1):
                received.extend(byte)
                if len(received) >= LOG_BYTES:
                    return

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    reader.join(LOG_WAIT_S)
    with contextlib.suppress(ValueError, RuntimeError, OSError):  # raised if the stream has ended by itself
        reply.raw.shutdown()
    lines = []
    for event in bytes(received).splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            if event.startswith(b"data:"):
                lines.append(dig(json.loads(event[5:]), "line"))
    return [line for line in lines if isinstance(line, str)]
