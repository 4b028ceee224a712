"""`fab collect`: one run on a pod that is up, and what the pod costs afterwards."""

import time
from functools import partial

from gpubench.bench.bundle import workload
from gpubench.bench.bundle.workload import Workload
from gpubench.bench.commands import outcome, quote
from gpubench.bench.commands.screen import Board, Screen, detail_for
from gpubench.bench.commands.task import ExitCode, chosen_stack
from gpubench.bench.results.folder import write_results_md
from gpubench.bench.run import pods
from gpubench.bench.run.card import CardRun
from gpubench.bench.run.collect import Collector
from gpubench.bench.run.feed import Feed
from gpubench.bench.setup.project import ignore_runs
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from gpubench.infra import clock
from gpubench.infra.config import projects, settings
from gpubench.infra.pricing.quotes import usd
from gpubench.infra.remote import ssh
from gpubench.infra.rental import rentals
from gpubench.infra.rental.ending import StillBilling
from gpubench.infra.rental.rentals import Rental


def collect(request: Request, stack: str, rental: Rental | None, replace: bool, verbose: bool) -> ExitCode:
    project, screen, feed = settings.project_root(), Screen(), Feed(detail_for(request, verbose))
    with workload.prepared(request, project, snapshot=False) as work:
        rental = rental or rentals.find(chosen_stack(stack), project)
        _check_image(rental, work)
        for line in (*quote.describe(work), *work.notices(), _deadline_notice(rental)):
            screen.say(line)
        ignore_runs(project, [rental.stack])
        card = CardRun(rental.stack, rental.lease.settings, rental=rental, phase="running", started=time.monotonic())
        collector = Collector(rental, work, partial(feed.say, card), partial(feed.show, card), replace)
        try:
            with Board(screen, [card], feed, partial(pods.spent_usd, project)).shown():
                result = collector.collect()
        except (KeyboardInterrupt, GpubenchError) as error:
            if rental.attempt.wanted and not isinstance(error, StillBilling):
                screen.say(_parting_notice(rental, isinstance(error, KeyboardInterrupt | ssh.Unreachable)))
            raise
    card.results, card.problem = [result], result.problem
    for damage in write_results_md(projects.results(project)):
        screen.say(f"Warning: left out of results.md: {damage}", "yellow")
    outcome.show_figures([card], work.plan, feed.detail, screen)
    outcome.show_ending(card, feed.detail, screen)
    screen.say(_closing_notice(rental))
    if not result.problem:
        return ExitCode.OK
    return ExitCode.ERROR if result.rc == ExitCode.ERROR else ExitCode.FAILED


def _check_image(rental: Rental, work: Workload) -> None:
    if work.image not in (None, rental.lease.settings.image) and not rental.attempt.free:
        raise GpubenchError(
            f"The pack needs the image {work.image}, and this pod has another. `fab run` rents with it; so does "
            f"`pulumi up` after `pulumi config set image {work.image} -s {rental.stack}`."
        )


def _deadline_notice(rental: Rental) -> str:
    when = f"{clock.moment(rental.attempt.deadline)}, in {clock.duration(rental.seconds_left())}"
    safe = "downloaded or uploaded" if rental.lease.settings.upload_url else "downloaded"
    loss = "" if rental.attempt.free else f" Results that are not {safe} by then are lost."
    return f"The pod of {rental.stack} ends at {when}.{loss}"


def _closing_notice(rental: Rental) -> str:
    destroy, left_s = f"`pulumi destroy -s {rental.stack}`", rental.seconds_left()
    if rental.attempt.free:
        return f"The pod is free, and stays up for another collect until {destroy}."
    billing = f"The pod still bills {usd(rental.attempt.usd_per_hour)}/h ({usd(rental.cost_usd())} so far)."
    if rental.idle_s is not None and rental.idle_s < left_s:
        when = f"Left idle, it ends itself at {clock.moment(rental.lease.now() + rental.idle_s)}"
        return f"{billing} {when}, in {clock.duration(rental.idle_s)}; {destroy} ends it now."
    return f"{billing} It ends at its deadline, {clock.moment(rental.attempt.deadline)}; {destroy} ends it now."


def _parting_notice(rental: Rental, resumable: bool) -> str:
    """For a collect that ends without its results."""
    rate = "" if rental.attempt.free else f" at {usd(rental.attempt.usd_per_hour)}/h"
    return (
        f"The pod stays up{rate} until {clock.moment(rental.attempt.deadline)} at the latest; "
        f"`pulumi destroy -s {rental.stack}` downloads what is left and ends it."
        + (" A run that has started carries on, and the same command re-attaches." if resumable else "")
    )
