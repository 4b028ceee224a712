"""A stack's latest log, from the best place that still has it."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.infra import clouds
from gpubench.infra.config import projects, settings, tools
from gpubench.infra.remote import ssh, uploads
from gpubench.infra.rental import rentals, store
from gpubench.text import Say

MAX_BYTES = 1 << 20  # of a log's end

_LATEST = """
run=$(ls runs 2>/dev/null | tail -n 1)
for log in "runs/$run/log.txt" "jobs/$run/setup.txt" start.log ""; do [ -f "$log" ] && break; done
echo "$log"
[ "$log" ] || exit 0
"""
_FOLLOW = """
tail -c {size} -f "$log" &
while [ "$run" ] && [ ! -e "jobs/$run/rc" ] && kill -0 $! && kill -0 "$(cat "jobs/$run/pid")"; do sleep 1; done 2>&-
sleep 1; kill $!
"""


def lines(project: Path, stack: str, say: Say, follow: bool = False) -> Iterator[str]:
    """From the pod, else from the host that is booting it, else from its uploads, else from results/."""
    try:
        yield from _from_pod(rentals.find(stack, project), say, follow)
        return
    except (rentals.NotUp, ssh.Unreachable, ssh.WrongHostKey) as error:
        say(str(error))
    found = store.of_stack(stack, project)
    for lease in found:
        if (attempt := lease.current) and attempt.pod_id and not attempt.ready:
            say("The host's own log:")
            yield from clouds.open_for(lease, attempt.cloud).logs(attempt.pod_id).splitlines()
            return
    results = projects.results(project) / stack
    if url := (found[0].settings if found else settings.load(project, stack)).upload_url:
        try:
            for run in uploads.read_back(url, stack, results):
                if run.stored:
                    say(f"Read back from {url}{'' if run.finished else ', unfinished'}: {results / run.stamp}")
            tools.rewrite_table(results.parent)
        except GpubenchError as error:
            if not any(results.glob("*/log.txt")):
                raise
            say(f"Warning: {error}")
    if not (latest := max(results.glob("*/log.txt"), default=None)):
        raise GpubenchError(f"There is no log of {stack}, on a pod{', in its uploads' if url else ''} or in {results}.")
    say(f"{latest}:")
    with latest.open("rb") as file:
        file.seek(max(latest.stat().st_size - MAX_BYTES, 0))
        yield from file.read().decode(errors="replace").splitlines()


def _from_pod(rental: rentals.Rental, say: Say, follow: bool) -> Iterator[str]:
    show = _FOLLOW.format(size=MAX_BYTES) if follow else f'tail -c {MAX_BYTES} "$log"'
    script = f"cd {shlex.quote(rental.root)} || exit{_LATEST}{show}"
    seconds = settings.MAX_MINUTES * 60 if follow else 30
    with rental.connect() as connection, ssh.started(connection, script, b"", seconds) as (output, _):
        name = output.readline(1000).decode(errors="replace").strip()
        say(f"{name} on the pod:" if name else "Nothing has run on this pod yet.")
        room = MAX_BYTES
        while (follow or room > 0) and (line := output.readline(1 << 16)):
            room -= len(line)
            yield line.decode(errors="replace").rstrip("\n")
