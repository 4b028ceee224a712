"""`fab run`: one quote, one confirmation, every pod at once, and one exit status."""

import hashlib
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import filelock
from msgspec import structs

from gpubench.bench.bundle import workload
from gpubench.bench.bundle.workload import Workload
from gpubench.bench.commands.compare_view import conclude
from gpubench.bench.commands.task import ExitCode, confirm
from gpubench.bench.results import folder as results
from gpubench.bench.results.compare import compare
from gpubench.bench.run import budget, progress
from gpubench.bench.run.budget import Seat
from gpubench.bench.run.collect import shown_path
from gpubench.bench.run.fleet import Fleet
from gpubench.bench.run.progress import Board, Screen
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from gpubench.infra.config import names, settings, tools
from gpubench.infra.pricing.quotes import usd
from gpubench.infra.rental import store

REFRESH_S = 0.25
# With several pods, the first of these that any of them earns.
GRAVEST_FIRST = [
    ExitCode.WRONG_ANSWER,
    ExitCode.SLOWER,
    ExitCode.FAILED,
    ExitCode.ERROR,
    ExitCode.NO_STOCK,
    ExitCode.UNDECIDED,
    ExitCode.OK,
]

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    stacks: str
    hosts: int
    budget_usd: float | None
    yes: bool
    keep: bool
    against: str | None
    rounds: int
    slower_limit: float | None


def run(request: Request, options: Options) -> ExitCode:
    project, screen = settings.project_root(), Screen()
    stacks = budget.stack_names(project, options.stacks, options.hosts)
    tools.find("pulumi")
    with ExitStack() as held:
        ours = held.enter_context(workload.prepared(request, project))
        schedule = [ours]
        if options.against:
            labelled = structs.replace(request, label=f"{request.label or ''} at {options.against}".strip())
            theirs = held.enter_context(workload.prepared(labelled, project, options.against))
            if theirs.image != ours.image:
                raise GpubenchError(
                    f"--against: the pack's image differs in {options.against}, and a pod has only one."
                )
            schedule = interleaved(theirs, ours, options.rounds)
        for notice in ours.notices():
            screen.say(notice)
        for stack in stacks:
            for number in range(1, options.hosts + 1):
                held.enter_context(_sole_run_on(names.replica(stack, number)))
        wanted = {stack: _overrides(project, stack, schedule, options.keep) for stack in stacks}
        seats = budget.arrange(project, wanted, options.hosts, options.budget_usd)
        screen.put(progress.quote_table(seats))
        if most_usd := sum(seat.most_usd for seat in seats):
            confirm(f"Go ahead, for at most {usd(most_usd)}?", options.yes)
        fleet = Fleet(project, seats, schedule, options.keep)
        with _signals_set(fleet.stop):
            _watch(fleet, screen)
            return _conclude(fleet, screen, options)


def interleaved(a: T, b: T, rounds: int) -> list[T]:
    """ABBA ABBA: a card that warms or drifts then favours neither side."""
    return [each for number in range(rounds) for each in ((b, a) if number % 2 else (a, b))]


def _overrides(project: Path, stack: str, schedule: list[Workload], keep: bool) -> dict[str, object]:
    has_card = settings.load(project, stack).card is not None
    minutes = sum(each.minutes(has_card) for each in schedule)
    wanted = {"runMinutes": minutes, "image": schedule[0].image, "idleMinutes": 0 if keep else None}
    return {name: value for name, value in wanted.items() if value is not None}


@contextmanager
def _sole_run_on(stack: str) -> Iterator[None]:
    """The first of two runs to finish would end the pod under the other."""
    backend = hashlib.sha256(store.backend().encode()).hexdigest()[:8]
    lock = filelock.FileLock(store.home() / "running" / f"{stack}-{backend}.lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise GpubenchError(f"Another `fab run` is using {stack}. Wait for it, or stop it first.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _signals_set(stop: threading.Event) -> Iterator[None]:
    def on_signal(*_: object) -> None:
        if not stop.is_set():
            stop.set()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup's choice stands
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _watch(fleet: Fleet, screen: Screen) -> None:
    thread, board, told = threading.Thread(target=fleet.run), Board(screen, fleet.seats), False
    thread.start()
    try:
        while thread.is_alive():
            thread.join(REFRESH_S)
            if fleet.stop.is_set() and not told:
                told = True
                screen.say("Interrupted: ending every pod now. This takes a few seconds.", "bold yellow")
            while not fleet.messages.empty():
                screen.say(fleet.messages.get())
            board.refresh()
    except BaseException:
        fleet.stop.set()
        raise
    finally:
        thread.join()
        board.close()
    while not fleet.messages.empty():
        screen.say(fleet.messages.get())


def _conclude(fleet: Fleet, screen: Screen, options: Options) -> ExitCode:
    seats = fleet.seats
    try:
        if len(seats) > 1:
            screen.put(progress.status_table(seats))
        codes = [_judge(seat, fleet.schedule, screen, options) for seat in seats]
        for warning in progress.repeated_gpus(seats):
            screen.say(warning, "yellow")
        if (fleet.project / "results").is_dir():
            for damage in results.write_results_md(fleet.project / "results"):
                screen.say(f"Warning: left out of the table: {damage}", "yellow")
            screen.say(f"Every run so far: {shown_path(fleet.project / 'results' / 'results.md')}")
    finally:
        for line, style in progress.last_lines(seats):
            screen.say(line, style)
    if any(seat.still_billing for seat in seats):
        return ExitCode.ERROR
    if fleet.stop.is_set() and any(seat.problem for seat in seats):
        return ExitCode.INTERRUPTED
    return min(codes, key=GRAVEST_FIRST.index)


def _judge(seat: Seat, schedule: list[Workload], screen: Screen, options: Options) -> ExitCode:
    for line, style in progress.outcome(seat):
        screen.say(line, style)
    if seat.phase == "no stock":
        return ExitCode.NO_STOCK
    code = ExitCode.FAILED if seat.problem else ExitCode.OK
    if not options.against:
        return code
    done = [(each is schedule[0], result.run) for each, result in zip(schedule, seat.results, strict=False)]
    before, after = ([run for is_old, run in done if run and is_old == old] for old in (True, False))
    if not (before and after):
        return code
    verdict = ExitCode.ERROR
    with suppress(OSError):
        old_name = f"{options.against} on {seat.stack}"
        verdict = conclude(compare(before, after, options.slower_limit), old_name, "the working tree")
    return ExitCode.FAILED if code and verdict != ExitCode.WRONG_ANSWER else verdict
