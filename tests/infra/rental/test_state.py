"""Every phase with every event, and seeded walks through them."""

import itertools
import random

import pytest
from msgspec.structs import replace

from gpubench.infra.clouds.base import Address, Pod
from gpubench.infra.rental import events as on
from gpubench.infra.rental import state
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.state import Action, Attempt, Phase

T = 1_800_000_000.0
NEW = Attempt(
    key="a", name="a", cloud="vast", key_id="k", created=T, deadline=T + 3600, published=T + 3600, since=T,
    settled=T + 60, boot_by=T + 600, usd_per_hour=1.0, usd_once=0.01, budget_usd=2.0,
)  # fmt: skip
R, B, Y, D, X, G = Phase
FOLLOWS = {R: {R, B, X, G}, B: {B, Y, X}, Y: {Y, D, X}, D: {D, Y, X}, X: {X, G}, G: {G, X}}


def listed(state="running", **facts):
    return Pod(id="1", name="a", state=state, **facts)


def listing(pod, at, found):
    return on.Listed(at, at, pod, found, "k")


def events(pod, at):
    pods = [listed(), listed("stopped"), listed(usd_per_hour=3.0), listed(traffic_usd=1.5)]
    return [
        on.Tick(at),
        *(on.End(at, reason, 2.0 if reason is Reason.NOW else None) for reason in Reason),
        *(on.Answered(at, *answer) for answer in [("1", listed()), ("1", None), (None, None)] if not pod.pod_id),
        on.Refused(at),
        *map(on.Described, pods),
        *(listing(pod, at, each) for each in [*pods, None]),
        *(on.LoggedIn(at, Address("h", 22), "key", "/", ready) for ready in (True, False)),
        on.Pulling(at + 600, 0.0),
        on.Checked({}),
        on.Prepared("true"),
        on.Moved(pod.deadline + 60, 2.0),
        on.Published(pod.deadline, "b"),
        on.Used(),
        on.Receiving(10**9, 100.0),
        *(
            on.Downloaded(at, pod.uses - stale, *flags)
            for stale in (0, 1)
            for flags in itertools.product((0, 1), (0, 1))
        ),
        on.Unreached(at, 10.0),
        on.Unstored(at),
        on.Reset(at),
        on.Terminated(at),
        on.Forgotten(at),
        on.Accounted(),
    ]


def may_lose_results(before, event, after):
    """The only-copy rule, said a second time."""
    at = event.at
    return (
        at >= after.deadline
        or before.reason is Reason.NOW
        or isinstance(event, on.Forgotten | on.Reset)
        or (isinstance(event, on.Downloaded) and event.last and event.uses == before.uses and before.phase is D)
        or (before.missing_since is not None and at - before.missing_since >= before.settle_s)
        or (before.reason is Reason.DESTROYED and before.listed_at - before.silent_since >= 120)
    )


def check(before, event, after):
    assert after.phase in FOLLOWS[before.phase] or isinstance(event, on.Forgotten)
    assert (after.reason is None) == after.wanted
    assert after.deadline <= before.deadline or isinstance(event, on.Moved)
    if before.phase in (Y, D) and before.holds_results and after.phase in (X, G):
        assert may_lose_results(before, event, after)
    if after.phase is G and before.phase is not G and before.pod_id:
        assert isinstance(event, on.Forgotten) or (isinstance(event, on.Listed) and event.pod is None)
    if state.next_action(after, getattr(event, "at", T)) is Action.TERMINATE:
        assert after.phase is X


def test_every_phase_with_every_event():
    tried = set()
    for seed in range(150):
        rng, pod, at = random.Random(seed), NEW, T
        for _ in range(25):
            at += rng.choice([0.1, 1, 5, 5, 30, 30, 200])
            outcomes = [(event, state.apply(pod, event)) for event in events(pod, at)]
            for event, after in outcomes:
                check(pod, event, after)
                tried.add((pod.phase, type(event)))
            # Mostly onwards to a pod in use, or a walk would spend its steps among the ended.
            alive = [after for _, after in outcomes if state.download_action(after) or after.wanted]
            ready = [after for after in alive if after.ready]
            pod = rng.choice(rng.choice([ready, alive, alive, alive] * 3 + [[]]) or alive or [a for _, a in outcomes])
            pod = rng.choice(outcomes)[1] if rng.random() < 0.08 else pod
    answered_late = {(phase, on.Answered) for phase in (B, Y, D)}  # these have their pod's id already
    assert tried == set(itertools.product(Phase, on.Event.__subclasses__())) - answered_late


@pytest.fixture
def working():
    pod = NEW
    for event in (
        on.Answered(T, "1", listed()),
        listing(NEW, T, listed()),
        on.LoggedIn(T, None, "k", "/", True),
        on.Used(),
    ):
        pod = state.apply(pod, event)
    return pod


def silent_for(pod, seconds, api_answers):
    start = pod.since
    for at in range(int(start), int(start + seconds), 5):
        pod = state.apply(pod, on.Unreached(at, 0))
        pod = state.apply(pod, listing(pod, at, listed())) if api_answers(at - start) else pod
        pod = state.apply(pod, on.Tick(at))
    return pod


@pytest.mark.parametrize(
    ("reason", "seconds", "api_answers", "ends"),
    [
        (Reason.FINISHED, 3000, lambda _: True, None),
        (Reason.FINISHED, 3700, lambda _: True, Reason.DEADLINE),
        (Reason.DESTROYED, 115, lambda _: True, None),
        (Reason.DESTROYED, 135, lambda _: True, Reason.SILENT),
        (Reason.DESTROYED, 3000, lambda _: False, None),
        (Reason.DESTROYED, 600, lambda at: not 50 < at < 500, None),
        (Reason.NOW, 25, lambda _: False, Reason.NOW),
    ],
)
def test_a_broken_link(working, reason, seconds, api_answers, ends):
    pod = silent_for(state.apply(working, on.End(T + 10, reason)), seconds, api_answers)
    assert (pod.reason if pod.phase is X else None) is ends


def test_a_pod_whose_answer_could_not_be_stored_is_not_silent(working):
    pod = state.apply(state.apply(working, on.End(T, Reason.DESTROYED)), on.Unreached(T, 0))
    for at in range(int(T), int(T + 200), 5):
        pod = state.apply(state.apply(pod, on.Unstored(at)), listing(pod, at, listed()))
    assert state.apply(pod, on.Unreached(T + 200, 0)).phase is D


def test_a_job_is_stopped_early_enough_for_its_backlog_and_extend_undoes_that(working):
    pod = state.apply(working, on.Receiving(10**10, 600.0))
    assert state.apply(pod, on.Tick(T + 2600)).ready
    pod = state.apply(pod, on.Tick(T + 2700))
    assert state.next_action(pod, T + 2700) is Action.DRAIN
    assert state.apply(pod, on.Moved(T + 7200, 3.0)).ready


def test_traffic_past_the_allowance_counts_against_the_budget(working):
    assert state.apply(working, on.Described(listed(traffic_usd=0.005))).deadline == working.deadline
    pod = state.apply(working, on.Described(listed(traffic_usd=1.5)))
    assert pod.cost_usd(pod.deadline + 60) == pytest.approx(2.0)
    assert replace(pod, deadline=working.deadline, traffic_usd=0.0) == working


def test_a_pod_that_only_waited_for_another_command_is_not_left_idle_for_a_round(working):
    home = on.Downloaded(T + 5, working.uses, busy=False, last=False)  # that command has not let go of it yet
    assert state.next_action(state.apply(working, home), T + 7) is Action.WAIT
    pod = state.apply(state.apply(working, on.End(T + 1, Reason.LAST_RUN)), home)
    assert [state.next_action(pod, T + at) for at in (5.5, 7)] == [Action.WAIT, Action.DOWNLOAD]
