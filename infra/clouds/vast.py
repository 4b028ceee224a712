"""Vast.ai, through its SDK's client.

The SDK's convenience calls are passed over where they hide something: they repeat a create, turn a failed listing
into an empty one, and fail on an instance that has no start date yet.
"""

from __future__ import annotations

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from gpubench.infra.clouds import boot, http, vast_instances, vast_offers
from gpubench.infra.clouds.base import BadKey, CloudError, Need, NoCredit, NoStock, Offer, Pod, PodSpec, Vendor
from gpubench.infra.clouds.http import amount, dig
from gpubench.infra.clouds.keys import Keys
from gpubench.infra.clouds.vast_cards import CARDS
from gpubench.infra.clouds.vast_instances import SSH_PORT

if TYPE_CHECKING:
    import requests

MIN_DISK_GB = 8
MAX_LABEL_CHARS = 256
PAGE_ROWS = 25  # the most that the server gives
LOG_WAIT_S = 20.0
# Statuses do not tell these apart: a bad key, a taken offer and a destroyed instance can each be a 404.
BAD_KEY = re.compile(r"invalid user key|session expired|auth_error|two.factor", re.IGNORECASE)
NO_INSTANCE = re.compile(r"\b(no_such_instance|not_found)\b")
# For docker/start.sh. A stopped instance still pays for its disk, so deleting gets a whole minute.
# Vast.ai's images keep their Python, and PyTorch, in /venv/main.
ON_POD = f"""
key=$CONTAINER_API_KEY path=/api/v0/instances/$CONTAINER_ID/ port={SSH_PORT} PATH=/venv/main/bin:$PATH
end_pod() {{
  ask DELETE "$path" {{}}
  ((asked > 14)) && ask PUT "$path" '{{"state":"stopped"}}'
}}
"""
# Hosts keep these images' lower layers. Neither has sshd, which the start script installs.
IMAGES = boot.Images(
    "vastai/base-image:cuda-12.8.1-cudnn-devel-ubuntu22.04", "vastai/pytorch:2.8.0-cuda-12.8.1-py312-24.04"
)


class _Outcome(msgspec.Struct):
    success: Any = None
    error: Any = None
    msg: Any = None
    detail: Any = None
    new_contract: Any = None


class _One(msgspec.Struct):
    instances: vast_instances.Row | None


class _Page(msgspec.Struct):
    instances: list[vast_instances.Row]
    next_token: str | None = None
    total_instances: int = 0


class Vast:
    name = "vast"
    can_rename = True

    def __init__(self) -> None:
        self._key, self._key_source = VENDOR.keys.find()
        self._wire = vast_offers.wire(self._key)
        self.key_id = self._wire.key_id

    @property
    def skew_s(self) -> float:
        return self._wire.skew_s

    def account(self) -> str | None:
        """A key without the `user_read` scope is not told."""
        try:
            user = dig(http.parsed(self._call("name the account", "get", "/users/current/"), dict), "id")
        except CloudError:
            return None
        return str(user) if amount(user) else None

    def offers(self, need: Need) -> list[Offer]:
        if not need.card.on(self.name):
            return []
        if need.disk_gb < MIN_DISK_GB:
            raise CloudError(f"Vast.ai needs a diskGb of at least {MIN_DISK_GB}.")
        doing = f"search for the {need.card.title}"
        reply = self._call(doing, "post", "/bundles/", json_data=vast_offers.query(need))
        return vast_offers.ranked(self._wire.decode(doing, reply, vast_offers.Search).offers, need, self._wire)

    def create(self, offer: Offer, spec: PodSpec) -> Pod:
        from vastai.api.instances import build_create_instance_payload

        doing = f"rent offer {offer.id}"
        if spec.upload_key:
            self._wire.secrets.add(spec.upload_key)
        body = build_create_instance_payload(
            image=boot.image(spec.need, IMAGES),
            disk=spec.need.disk_gb,
            label=_label(spec.name),
            env={**boot.environment(spec, offer, self._wire.url), f"-p {SSH_PORT}:{SSH_PORT}": "1"},
            # Our script is the entry point. In SSH mode it would wait for Vast.ai's launcher, which can fail for good.
            runtype="args",
            onstart_cmd="/bin/bash",
            args=["-c", boot.command(ON_POD)],
            user="root",
            cancel_unavail=True,  # else a machine that is busy leaves a stopped instance, which pays for its disk
        )
        reply = self._send(doing, "put", f"/asks/{int(offer.id)}/", json_data=body)
        outcome = http.parsed(reply, _Outcome) or _Outcome()
        if pod_id := amount(outcome.new_contract) and str(int(outcome.new_contract)):
            if reply.ok and outcome.success is True:
                return Pod(id=pod_id, name=spec.name, state="starting", machine=offer.machine)
            raise self._wire.unanswered(doing, f"it failed, yet left instance {pod_id}", pod_id)
        self._check(doing, reply)
        raise self._wire.unanswered(doing, "it named no instance")

    def get(self, pod_id: str) -> Pod | None:
        doing = f"show instance {pod_id}"
        reply = self._send(doing, "get", _path(pod_id), query_args={"owner": "me"})
        if self._says_gone(reply):
            return None
        self._check(doing, reply)
        row = self._wire.decode(doing, reply, _One).instances
        return vast_instances.pod(row, self._wire) if row else None

    def pods(self) -> list[Pod]:
        doing = "list the instances"
        query: dict[str, Any] = {"limit": PAGE_ROWS, "order_by": [{"col": "id", "dir": "asc"}], "select_filters": {}}
        found: dict[int, Pod] = {}
        totals: list[int] = []
        tokens: set[str] = set()
        while len(totals) < http.MAX_PAGES:
            page = self._wire.decode(doing, self._call(doing, "get", "/api/v1/instances/", query_args=query), _Page)
            found |= {row.id: vast_instances.pod(row, self._wire) for row in page.instances}
            totals.append(page.total_instances)
            if not page.next_token:
                if len(found) < min(totals):
                    raise self._wire.unanswered(doing, f"it counted {min(totals)} and listed {len(found)}")
                return list(found.values())
            if page.next_token in tokens:
                break
            tokens.add(page.next_token)
            query["after_token"] = page.next_token
        raise self._wire.unanswered(doing, "its pages do not come to an end")

    def logs(self, pod_id: str) -> str:
        """Both logs: a failed pull is in the daemon's, and a failed start script in the container's."""
        with ThreadPoolExecutor(2) as pool:
            return "\n".join(dict.fromkeys(pool.map(partial(self._log, pod_id), ({"daemon_logs": "true"}, {}))))

    def _log(self, pod_id: str, source: dict[str, str]) -> str:
        """The host uploads it on request, to an address that must not be sent our key."""
        doing = "show the instance's log"
        try:
            body = {"tail": "100", **source}
            reply = self._call(doing, "put", f"/instances/request_logs/{int(pod_id)}/", json_data=body)
            url = dig(http.parsed(reply, dict), "result_url")
            if not isinstance(url, str) or not url.startswith(("https://", f"{self._wire.url}/")):
                return "Vast.ai has no log for the instance."
            return self._wire.log(self._wire.bounded(doing, lambda: _download_log(url)).splitlines()[-10:])
        except CloudError as error:
            return str(error)

    def rename(self, pod_id: str, name: str) -> None:
        doing = f"relabel instance {pod_id}"
        self._confirm(doing, self._send(doing, "put", _path(pod_id), json_data={"label": _label(name)}))

    def terminate(self, pod_id: str) -> None:
        doing = f"destroy instance {pod_id}"
        reply = self._send(doing, "delete", _path(pod_id))
        if not self._says_gone(reply):
            self._confirm(doing, reply)

    def _send(self, doing: str, verb: str, path: str, **options: Any) -> requests.Response:
        from vastai.api.client import VastClient

        client = VastClient(self._key, self._wire.url, retry=1, timeout=http.TIMEOUT_S)  # `retry` counts attempts
        return self._wire.send(doing, lambda: getattr(client, verb)(path, **options))

    def _call(self, doing: str, verb: str, path: str, **options: Any) -> requests.Response:
        reply = self._send(doing, verb, path, **options)
        self._check(doing, reply)
        return reply

    def _confirm(self, doing: str, reply: requests.Response) -> None:
        self._check(doing, reply)
        if self._wire.decode(doing, reply, _Outcome).success is not True:
            raise self._wire.unanswered(doing, "it did not say that it had")

    def _check(self, doing: str, reply: requests.Response) -> None:
        """Raise for any failure, which may come as HTTP 200."""
        outcome = http.parsed(reply, _Outcome)
        if reply.status_code == 200 and outcome and outcome.success in (True, None) and not outcome.error:
            return
        reason = self._reason(reply)
        if reply.status_code < 500 and "spend_rate_limit" in (reason or reply.text[:1000]):
            raise NoCredit(
                "The Vast.ai account has reached its spending limit, which is near zero until its email is verified. "
                "Verify it, or choose a cheaper card, or wait a few hours."
            )
        if reason and reply.status_code < 500:
            if "search_quota_exceeded" in reason:
                raise CloudError("This Vast.ai account has used up its searches until midnight UTC.")
            if BAD_KEY.search(reason) or reply.status_code == 401:
                raise BadKey(f"Vast.ai refused the key in {self._key_source}: {reason}")
            if "insufficient_credit" in reason:
                raise NoCredit(f"The Vast.ai account needs credit: {reason}")
            if "no_such_ask" in reason:
                raise NoStock(f"Vast.ai could not {doing}: it has been taken.")
        self._wire.check_answered(doing, reply, reason)
        if reply.status_code == 403:
            scopes = "It needs the scopes misc, instance_read and instance_write."
            raise BadKey(f"The Vast.ai key in {self._key_source} may not {doing}: {reason}. {scopes}")
        raise CloudError(f"Vast.ai refused to {doing} (HTTP {reply.status_code}): {reason}")

    def _reason(self, reply: requests.Response) -> str | None:
        """Never the whole body, which can hold the instance's key."""
        if not (outcome := http.parsed(reply, _Outcome)):
            return None
        parts = (self._wire.text(part) for part in (outcome.error, outcome.msg, outcome.detail))
        return ": ".join(filter(None, parts)) or "no reason given"

    def _says_gone(self, reply: requests.Response) -> bool:
        reason = self._reason(reply) or ""
        return bool(NO_INSTANCE.search(reason)) and not BAD_KEY.search(reason)


def _key_files() -> list[Path]:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [config / "vastai" / "vast_api_key", Path.home() / ".vast_api_key"]


VENDOR: Vendor = Vendor(
    open=Vast,
    keys=Keys("Vast.ai", "VAST_API_KEY", _key_files),
    pod_key_variable="CONTAINER_API_KEY",
    cards=CARDS,
    address_variable=vast_offers.ADDRESS_VARIABLE,
    prices=lambda cards: vast_offers.prices(cards, VENDOR.keys.find()[0]),
    public_prices=vast_offers.public_prices,
)


def _path(pod_id: str) -> str:
    return f"/instances/{int(pod_id)}/"  # without the last slash, the server redirects


def _label(name: str) -> str:
    if len(name) > MAX_LABEL_CHARS:
        raise CloudError(f"Vast.ai takes {MAX_LABEL_CHARS} characters for a pod's name. Shorten the stack's name.")
    return name


def _download_log(url: str) -> str:
    import requests

    give_up = time.monotonic() + LOG_WAIT_S
    while time.monotonic() < give_up:
        try:
            with requests.get(url, stream=True, timeout=LOG_WAIT_S, allow_redirects=False) as reply:
                if reply.status_code == 200:
                    return str(next(reply.iter_content(1 << 18), b""), "utf-8", "replace")
        except (requests.RequestException, ValueError):
            break
        time.sleep(0.5)
    return "The host did not upload its log."
