"""From a request to a fleet that is ready to rent. Whatever can be refused for nothing is refused here."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import structs

from gpubench.bench.bundle import workload
from gpubench.bench.run import budget, pods
from gpubench.bench.run.feed import Feed
from gpubench.bench.run.fleet import Fleet
from gpubench.bench.run.options import Options
from gpubench.bench.run.schedule import Schedule
from gpubench.bench.setup.project import provide
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from gpubench.infra.config import names, projects, settings, tools
from gpubench.text import Say


@contextmanager
def prepared(request: Request, options: Options, feed: Feed, say: Say) -> Iterator[Fleet]:
    """The fleet, quoted. Its stacks are this run's alone until the block ends."""
    project = settings.project_root()
    stacks = budget.stack_names(project, options)
    request = structs.replace(request, minutes=options.minutes)
    with ExitStack() as held:
        ours, baseline = held.enter_context(workload.prepared(request, project)), None
        if options.against:
            labelled = structs.replace(request, label=f"{request.label or ''} at {options.against}".strip())
            baseline = held.enter_context(workload.prepared(labelled, project, options.against))
            if baseline.image != ours.image and not options.image:
                raise GpubenchError(f"The pack's image differs in {options.against}, and a pod has one. Give --image.")
        schedule = Schedule(ours, baseline, options.rounds, options.slower_limit)
        if projects.is_hidden(project) or not projects.environment(project).exists():
            local = any(settings.load(project, stack).cloud == ("local",) for stack in stacks)
            kernels = not all(pack.manifest.command for pack in ours.plan.packs.values())
            provide(project, say, sshd=local, opencl=local and kernels)
        held.enter_context(_programs_of(project))
        tools.find("pulumi")
        for stack in stacks:
            for number in range(1, options.hosts + 1):
                held.enter_context(pods.sole_run_on(project, names.replica(stack, number)))
        yield Fleet(project, budget.arrange(project, stacks, schedule, options), schedule, options.keep, feed)


@contextmanager
def _programs_of(project: Path) -> Iterator[None]:
    """A program that calls us gets its own PATH back."""
    before = os.pathsep.join(os.get_exec_path())
    tools.use_projects_programs(project)
    try:
        yield
    finally:
        os.environ["PATH"] = before
