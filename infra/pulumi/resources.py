"""What Pulumi's two resources do. Both keep only plain values in its state, and nothing secret."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import CloudError
from gpubench.infra.config import names, tools
from gpubench.infra.config.settings import PAID_CLOUDS, Settings, project_root
from gpubench.infra.pricing import quotes
from gpubench.infra.pulumi import on_ready
from gpubench.infra.rental import ending, rentals, renting, store
from gpubench.infra.rental.store import Attempt, Lease
from gpubench.text import Say

FORMAT = 1

Properties = dict[str, Any]
Change = Literal["none", "update", "replace"]

# A live pod can take these on. Any other setting is built into it.
_ADJUSTABLE = ("budgetUsd", "maxMinutes", "bootMinutes", "runMinutes", "settleSeconds", "onReady")
_CHOSEN_BY_RUN = ("image", "idleMinutes", "budgetUsd")


class Resource:
    def __init__(self, say: Say, cancelled: Callable[[], bool]) -> None:
        self.say, self.cancelled = say, cancelled

    def lease(self, state: Properties) -> tuple[Lease, bool]:
        """The lease, and whether this machine knew it: a colleague may have made it, or its folder be lost."""
        if state.get("format", FORMAT) != FORMAT:
            raise GpubenchError(f"This stack's state has format {state['format']:g}; this gpubench reads {FORMAT}.")
        try:
            if lease := store.load(state["tag"]):
                return lease, True
        except store.Damaged:
            self.say(f"Warning: the lease of {state['stack']} was damaged, so runs that are not yet home are lost.")
        return store.create(state["tag"], state["stack"], project_root()), False


class LeaseResource(Resource):
    """Free. It is in the state before anything is rented, so deleting it ends a pod that the state never saw."""

    def create(self, inputs: Properties) -> Properties:
        stack, project = inputs["stack"], project_root()
        # If the state was lost, a new tag would rent a second pod and forget the first.
        earlier = [lease for lease in store.of_stack(stack) if lease.billing and lease.project == str(project)]
        lease = earlier[0] if earlier else store.create(names.new_tag(stack), stack, project)
        return self.update({"tag": lease.tag, "keys": {}}, inputs)

    def diff(self, state: Properties, inputs: Properties) -> Change:
        return "none" if inputs.items() <= state.items() else "update"

    def update(self, state: Properties, inputs: Properties) -> Properties:
        keys = dict(state["keys"])
        for name in set(inputs["clouds"]) & set(PAID_CLOUDS):
            with contextlib.suppress(CloudError):
                keys[name] = clouds.open_paid(name).key_id
        return {**inputs, "format": FORMAT, "tag": state["tag"], "keys": keys}

    def read(self, state: Properties) -> Properties | None:
        return state

    def delete(self, state: Properties) -> None:
        lease, known = self.lease(state)
        if not known:
            self._assume_unanswered(lease, state)
        others = rentals.release(lease, self.say)
        if others and not os.environ.get(tools.HAND_OVER_ENV):
            self.say(f"Warning: still billing: {', '.join(sorted(others))}. See `fab status`; `fab down` ends yours.")

    def _assume_unanswered(self, lease: Lease, state: Properties) -> None:
        """Nothing says what was asked for under this tag, so every cloud that had a key must be watched."""
        now = lease.now()
        with lease.editing():
            lease.settings = Settings(settle_seconds=state["settleSeconds"])
            for name, key_id in state["keys"].items():
                settled = now + lease.settings.settle_seconds
                unknown = Attempt(
                    name=lease.tag, cloud=name, key_id=key_id, created=now, deadline=now, settled=settled, foreign=True
                )
                lease.attempts.append(unknown)
        ending.last_look(lease, self.say)


class PodResource(Resource):
    def create(self, inputs: Properties) -> Properties:
        return self._rent(self.lease(inputs)[0], inputs)

    def diff(self, state: Properties, inputs: Properties) -> Change:
        # As settings, not as stored: one that the state's release did not have then takes its default.
        before, after = _settings(state), _settings(_with_runs_choices(state, inputs))
        if state["tag"] != inputs["tag"] or _built_in(before) != _built_in(after):
            return "replace"
        lease = self._known(state)
        if not renting.is_alive(lease):
            return "replace"
        rentals.revive_guard(lease)
        return "update" if before != after or self._unfinished(lease) else "none"

    def update(self, state: Properties, inputs: Properties) -> Properties:
        lease, inputs = self._known(state), _with_runs_choices(state, inputs)
        if lease.current and lease.current.foreign:
            raise GpubenchError(f"The pod of {lease.stack} was rented from another machine: change it from there.")
        return self._rent(lease, inputs, _limits(_settings(state)) != _limits(_settings(inputs)))

    def read(self, state: Properties) -> Properties | None:
        lease = self._known(state)
        renting.is_alive(lease)
        return state if lease.billing else None

    def delete(self, state: Properties) -> None:
        lease = self._known(state)
        pods = [attempt for attempt in lease.attempts[lease.budget_from :] if attempt.pod_id and not attempt.free]
        if any(attempt.foreign for attempt in lease.billing):
            self.say("Warning: this machine cannot log in to the pod, so results that are still on it are lost.")
        home = {stamp for stamp, whole in lease.runs.items() if whole}
        rentals.end(lease, self.say)
        arrived = lease.runs.keys() - home
        rentals.report(lease, self.say)
        if pods:
            gone = f"a complete listing of the {pods[-1].cloud} account no longer shows {pods[-1].name}"
            self.say(f"Billing has stopped: {gone}. It cost at most {quotes.usd(lease.spent_usd())}.")
        if arrived:
            tools.rewrite_table(lease.results.parent)

    def _rent(self, lease: Lease, inputs: Properties, new_limits: bool = False) -> Properties:
        settings = _settings(inputs)
        wait = not os.environ.get(tools.HAND_OVER_ENV)
        try:
            if lease.current and _built_in(lease.settings) != _built_in(settings):
                ending.end(lease, "the stack's settings changed", self.say)
            new_limits |= bool(lease.current) and _limits(lease.settings) != _limits(settings)
            renting.configure(lease, project_root(), settings)
            attempt = renting.rent(lease, self.say, self.cancelled, wait=wait)
            if new_limits and attempt.ready:
                renting.apply_limits(lease, attempt)
            if wait:
                on_ready.run(rentals.Rental(lease, attempt), self.say, self.cancelled)
        except GpubenchError as error:
            with lease.editing():
                lease.failure = type(error).__name__, str(error)
            raise
        if attempt.ready:
            left = clock.duration(attempt.deadline - lease.now())
            self.say(f"Ready until {clock.moment(attempt.deadline)} ({left}). Next: fab collect --stack {lease.stack}")
        return {
            **inputs,
            "format": FORMAT,
            "cloud": attempt.cloud,
            "podId": attempt.pod_id,
            "podName": attempt.name,
            "keyId": attempt.key_id,
            "account": attempt.account,
            "host": attempt.address and attempt.address.host,
            "port": attempt.address and attempt.address.port,
            "usdPerHour": attempt.usd_per_hour,
            "created": attempt.created,
            "deadline": attempt.deadline,
            "limit": attempt.limit,
        }

    def _unfinished(self, lease: Lease) -> bool:
        attempt = lease.current
        if not attempt or attempt.foreign:
            return False
        return not attempt.ready or on_ready.is_due(attempt, lease.settings.on_ready)

    def _known(self, state: Properties) -> Lease:
        """The lease, told of the pod in Pulumi's state if that was rented from another machine."""
        lease, known = self.lease(state)
        with lease.editing():
            if not known:
                lease.settings = _settings(state)
            if state["cloud"] in PAID_CLOUDS and all(each.created != state["created"] for each in lease.attempts):
                attempt = Attempt(
                    name=state["podName"],
                    cloud=state["cloud"],
                    key_id=state["keyId"],
                    account=state.get("account"),
                    usd_per_hour=state["usdPerHour"],
                    budget_usd=lease.settings.budget_usd,
                    created=state["created"],
                    deadline=state["limit"],  # its owner may have extended it
                    settled=state["created"] + lease.settings.settle_seconds,
                    pod_id=state.get("podId"),
                    foreign=True,
                )
                lease.attempts.append(attempt)
        return lease


def _settings(properties: Properties) -> Settings:
    return msgspec.convert(properties["settings"], Settings, strict=False)  # Pulumi's numbers are all floats


def _with_runs_choices(state: Properties, inputs: Properties) -> Properties:
    """What `fab run` chose for its pod stands until the stack's own value for it changes."""
    if "stackSettings" not in state or "stackSettings" in inputs:
        return inputs
    then, now = state["stackSettings"], inputs["settings"]
    standing = {name: state["settings"].get(name) for name in _CHOSEN_BY_RUN if then.get(name) == now.get(name)}
    return inputs | {"settings": now | standing, "stackSettings": now}


def _limits(settings: Settings) -> tuple[float, float]:
    return settings.budget_usd, settings.max_minutes


def _built_in(settings: Settings) -> Properties:
    return {name: value for name, value in msgspec.to_builtins(settings).items() if name not in _ADJUSTABLE}
