"""What Pulumi's two resources do. Both keep only plain values in its state, and nothing secret."""

import contextlib
import getpass
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds.base import Address, CloudError
from gpubench.infra.config import names, projects, tools
from gpubench.infra.config.settings import PAID_CLOUDS, Settings, built_in, project_root
from gpubench.infra.pricing import quotes
from gpubench.infra.pulumi import on_ready, process
from gpubench.infra.remote import ssh
from gpubench.infra.rental import ending, rentals, renting, store
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.state import Attempt, Phase
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

FORMAT = 1

Properties = dict[str, Any]
Change = Literal["none", "update", "replace"]


class Resource:
    def __init__(self, say: Say, cancelled: Callable[[], bool]) -> None:
        self.say, self.cancelled = say, cancelled

    def lease(self, state: Properties, *, in_memory: bool = False) -> tuple[Lease, bool]:
        """The lease, and whether this machine knew it: a colleague may have made it, or its file be lost.

        A preview must write nothing, and nothing tells us that it is one: so whatever only looks does so `in_memory`.
        """
        if state.get("format", FORMAT) != FORMAT:
            raise GpubenchError(f"This stack's state has format {state['format']:g}; this gpubench reads {FORMAT}.")
        project, found = project_root(), None
        with contextlib.suppress(store.Damaged):
            found = store.load(state["tag"])
        if found:
            _check_owner(found, project)
        if in_memory:
            return (found or store.blank(state["tag"], state["stack"], project)).unattached(), bool(found)
        lease = found or store.create(state["tag"], state["stack"], project, must_save=False)
        if lease.belongs_to(project):
            lease.claim(project)
        if not found and (lease.folder / ssh.CLIENT_KEY).exists():
            self.say(f"Warning: the lease of {lease.stack} was damaged, and is rebuilt from Pulumi's state.")
            lease.set(rebuilt=True)
        return lease, bool(found)


class LeaseResource(Resource):
    """Free. It is in the state before anything is rented, so deleting it ends a pod that the state never saw."""

    def create(self, inputs: Properties) -> Properties:
        stack, project = inputs["stack"], project_root()
        # If the state was lost, a new tag would rent a second pod and forget the first.
        earlier = [lease for lease in store.of_stack(stack, project) if lease.billing]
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
        now, settle_s = lease.now(), state["settleSeconds"]
        unknown = [
            Attempt(
                key=name,
                name=lease.tag,
                cloud=name,
                key_id=key_id,
                created=now,
                deadline=now,
                settle_s=settle_s,
                settled=now + settle_s,
                foreign=True,
            )
            for name, key_id in state["keys"].items()
        ]
        lease.set(settings=Settings(settle_seconds=settle_s), attempts=unknown)
        ending.last_look(lease, self.say)


class PodResource(Resource):
    def create(self, inputs: Properties) -> Properties:
        return self._rent(self.lease(inputs)[0], inputs)

    def diff(self, state: Properties, inputs: Properties) -> Change:
        # As settings, not as stored: one that the state's release did not have then takes its default.
        before, after = _settings(state), _settings(_with_runs_choices(state, inputs))
        if state["tag"] != inputs["tag"] or built_in(before) != built_in(after):
            return "replace"
        lease = self._known(state, in_memory=True)
        if not renting.is_alive(lease):
            # An update finds out first whether it is dead, and lets a job finish that it has been left to.
            return "update" if any(pod.at_stake for pod in lease.billing) else "replace"
        return "update" if before != after or self._unfinished(lease) else "none"

    def update(self, state: Properties, inputs: Properties) -> Properties:
        lease, inputs = self._known(state), _with_runs_choices(state, inputs)
        if lease.current and lease.current.foreign and renting.is_alive(lease):
            raise GpubenchError(f"The pod of {lease.stack} was rented from another machine: change it from there.")
        return self._rent(lease, inputs, _limits(_settings(state)) != _limits(_settings(inputs)))

    def read(self, state: Properties) -> Properties | None:
        lease = self._known(state, in_memory=True)
        renting.is_alive(lease)
        return state if any(pod.reason is not Reason.VANISHED for pod in lease.billing) else None

    def delete(self, state: Properties) -> None:
        lease = self._known(state)
        pods = [attempt for attempt in lease.attempts[lease.budget_from :] if attempt.pod_id and not attempt.free]
        if any(attempt.foreign for attempt in lease.billing):
            self.say("Warning: this machine cannot log in to the pod, so results that are still on it are lost.")
        before = lease.runs
        rentals.end(lease, Reason.DESTROYED, self.say, cancelled=self.cancelled)
        arrived = lease.runs != before or lease.lost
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
            if lease.current and built_in(lease.settings) != built_in(settings):
                ending.end(lease, Reason.DESTROYED, self.say, detail="the stack's settings changed")
            new_limits |= bool(lease.current) and _limits(lease.settings) != _limits(settings)
            renting.configure(lease, project_root(), settings)
            attempt = renting.rent(lease, self.say, self.cancelled, wait=wait)
            if new_limits and attempt.ready:
                renting.apply_limits(lease, attempt)
            if wait:
                on_ready.run(rentals.Rental(lease, attempt), self.say, self.cancelled)
        except GpubenchError as error:
            lease.set(failure=(type(error).__name__, str(error)))
            if wait and not lease.billing:
                _select_one_that_bills()
            raise
        attempt = lease.latest(attempt)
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

    def _known(self, state: Properties, *, in_memory: bool = False) -> Lease:
        """The lease, told of the pod in Pulumi's state if it does not know that one."""
        lease, known = self.lease(state, in_memory=in_memory)
        if not known:
            lease.set(settings=_settings(state))
        ours = not known and (lease.folder / ssh.CLIENT_KEY).exists()
        if (ours or state["cloud"] in PAID_CLOUDS) and all(each.created != state["created"] for each in lease.attempts):
            attempt = _from_state(state, lease.settings, ours)
            lease.change(lambda lease: lease.add(attempt))
        return lease


def _from_state(state: Properties, settings: Settings, ours: bool) -> Attempt:
    """`ours` if this machine has its SSH key."""
    user = getpass.getuser() if state["cloud"] == "local" else "root"
    settle_s = 0.0 if settings.free else settings.settle_seconds
    return Attempt(
        key=state["podName"],
        name=state["podName"],
        cloud=state["cloud"],
        key_id=state["keyId"],
        account=state.get("account"),
        foreign=not ours,
        pod_id=state.get("podId"),
        address=Address(state["host"], int(state["port"]), user) if ours and state.get("host") else None,
        phase=Phase.READY if state.get("podId") else Phase.REQUESTED,
        holds_results=bool(state.get("podId")),
        usd_per_hour=state["usdPerHour"],
        created=state["created"],
        deadline=state["limit"],  # it may have been extended
        published=state["limit"],
        limit=state["limit"],
        settle_s=settle_s,
        settled=state["created"] + settle_s,
    )


def _check_owner(lease: Lease, project: Path) -> None:
    """This machine's projects share one state, and so the names of their stacks. A team shares its state on purpose."""
    in_use = any(not pod.foreign for pod in lease.billing) or renting.is_under_way(lease)
    if in_use and not lease.belongs_to(project) and store.has_own_state(project):
        raise GpubenchError(
            f"The stack {lease.stack} is up for the project in {projects.user_folder(Path(lease.project))}, and was "
            f"left alone. End it from there, or with `fab down`; or give this project's stack another name."
        )


def _select_one_that_bills() -> None:
    """An `up` that rented nothing must not leave a bare `pulumi destroy` meaning its empty stack."""
    if billing := [(pod.created, lease.stack) for lease in store.of_project() for pod in lease.billing]:
        process.select(project_root(), max(billing)[1])


def _settings(properties: Properties) -> Settings:
    return msgspec.convert(properties["settings"], Settings, strict=False)  # Pulumi's numbers are all floats


def _with_runs_choices(state: Properties, inputs: Properties) -> Properties:
    """What `fab run` chose for its pod stands until the stack's own value for it changes."""
    if "stackSettings" not in state or "stackSettings" in inputs:
        return inputs
    then, now = state["stackSettings"], inputs["settings"]
    standing = {name: value for name, value in state["settings"].items() if name in now and then.get(name) == now[name]}
    return inputs | {"settings": now | standing, "stackSettings": now}


def _limits(settings: Settings) -> tuple[float, float]:
    return settings.budget_usd, settings.max_minutes
