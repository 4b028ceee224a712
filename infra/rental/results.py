"""A lease's runs: downloading them into its project, and accounting for those that a pod took with it."""

from __future__ import annotations

import contextlib
import errno
import operator
import os
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra.remote import download, uploads
from gpubench.infra.remote.download import MAX_RUNS, BadCopy, Progress, Report
from gpubench.infra.rental import events as on
from gpubench.infra.rental.state import Attempt
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

if TYPE_CHECKING:
    from fabric import Connection

LOCK = "copy.lock"  # one download at a time
USERS_LOCK = "users.lock"  # shared by the commands that have a job on the pod, or are about to
JOB_DIED = "its job died first: the pod restarted, its disk was full, or the job was killed"


class CannotStore(GpubenchError):
    """This machine cannot take the download."""


def fetch(
    lease: Lease,
    pod: Attempt,
    keep_going: Callable[[Progress], bool],
    stop_jobs: bool = False,
    connection: Connection | None = None,
) -> Report:
    """One pass over the runs that are not yet downloaded. Hold `LOCK`."""
    source = download.Source(lease.login(pod), pod.root, sys.executable if pod.cloud == "local" else None)

    def into(results: Path) -> Report:
        report = download.download(
            source,
            results,
            done={stamp for stamp, done in lease.runs.items() if done},
            admit=partial(admit, lease, results=results),
            keep_going=keep_going,
            stop_jobs=stop_jobs,
            connection=connection,
        )
        for run in (run for run in report.runs if run.finished):
            _mark_other_copies(lease, run.folder, f"all of it is in {run.folder}")
        return report

    results = destination(lease)
    try:
        return into(results)
    except OSError as error:
        # A second copy on the same full disk would only take the room that the first needs.
        if results != lease.rescued and not (error.errno == errno.ENOSPC and _same_disk(results, lease.folder)):
            with contextlib.suppress(OSError):
                return into(lease.rescued)
        raise CannotStore(f"Cannot write to {results}: {error.strerror or error}.") from None


def destination(lease: Lease) -> Path:
    """A project that has been moved or deleted is not made again under its old name."""
    return lease.results if lease.results.parents[1].is_dir() else lease.rescued


def folder_of(lease: Lease, stamp: str) -> Path:
    """Where the run's best copy is."""
    found = _copies(lease, stamp)
    return max(found, key=lambda each: (ran_to_its_end(each), each.stat().st_mtime), default=destination(lease) / stamp)


def admit(lease: Lease, stamp: str, results: Path | None = None) -> None:
    """Record a run of the pod, which may from then on write to the run's folder. Its loss would be named."""
    if stamp in lease.runs:
        return
    folder = (results or lease.results) / stamp
    if not _may_fill(lease, folder):
        raise BadCopy(f"The pod's run would overwrite {folder}, which did not come from it.")
    if len(lease.runs) >= MAX_RUNS:
        raise BadCopy(f"The pod has more than the limit of {MAX_RUNS} runs.")
    lease.change(lambda lease: setattr(lease, "runs", {stamp: False} | lease.runs))


def pending(lease: Lease) -> list[str]:
    """The runs that are neither downloaded nor known to be lost."""
    return sorted(stamp for stamp, done in lease.runs.items() if not done and stamp not in lease.lost)


def account(lease: Lease, pod: Attempt, say: Say) -> None:
    """For a pod that is gone: read back what it uploaded, and name the rest in each run's record. Hold `LOCK`."""
    # Runs belong to the newest pod that was logged in to: an earlier one's end says nothing of them.
    had_the_runs = [each.key for each in lease.attempts if each.root][-1:] == [pod.key]
    if had_the_runs and not pod.drained and not pod.free and lease.settings.upload_url:
        _read_uploads(lease, lease.settings.upload_url, say)
    stamps = pending(lease) if had_the_runs else []
    lost = {stamp: _name_losses(lease, stamp, pod) for stamp in stamps}
    if pod.at_stake and not stamps and not pod.foreign:
        say(f"Warning: {pod.name} ended before a last download, as {pod.why}. No run was known to be on it.")

    def edit(lease: Lease) -> None:
        lease.lost = lease.lost | lost
        lease.advance(pod, on.Accounted())

    lease.change(edit)


def ran_to_its_end(folder: Path) -> bool:
    return _recorded(folder, "status") in ("complete", "failed")


def name_death(folder: Path) -> None:
    """For a run that has ended and is downloaded: its record must not go on saying that it runs."""
    if _recorded(folder, "status") == "running":
        with contextlib.suppress(OSError):  # it still does not pass for complete
            download.name_losses(folder, JOB_DIED)


def losses(lease: Lease) -> list[str]:
    return [f"Warning: the run {stamp} {fate}" for stamp, fate in lease.lost.items()]


def _copies(lease: Lease, stamp: str) -> list[Path]:
    return [folder for folder in (lease.results / stamp, lease.rescued / stamp) if os.path.isdir(folder)]


def _mark_other_copies(lease: Lease, best: Path, why: str) -> None:
    """A copy's record comes first, and may say that the run is complete."""
    for copy in _copies(lease, best.name):
        with contextlib.suppress(OSError):
            if not copy.samefile(best):
                download.name_losses(copy, why)


def _name_losses(lease: Lease, stamp: str, pod: Attempt) -> str:
    folder, why = folder_of(lease, stamp), f"its pod ended first, as {pod.why}"
    fate = f"is partial: {why}. What was downloaded is in {folder}."
    if not folder.is_dir():
        fate = f"is {'not downloaded' if pod.free else 'lost'}: {why}."
    _mark_other_copies(lease, folder, why)
    for _ in range(2):
        try:
            return "\n".join([fate, *download.name_losses(folder, why)])
        except OSError:
            lease.free_spare_room()
    return f"{fate} Its record could not be written."


def _read_uploads(lease: Lease, url: str, say: Say) -> None:
    """An upload holds a run's log and record, and none of its other files."""
    try:
        fetched = uploads.read_back(url, lease.stack, destination(lease))
    except (GpubenchError, OSError) as error:
        say(f"Warning: could not read the pod's uploads. {error} Try: fab logs --stack {lease.stack}")
        return
    whole = {run.stamp: True for run in fetched if run.whole}
    lease.change(lambda lease: setattr(lease, "runs", lease.runs | whole))
    for run in (run for run in fetched if run.stored):
        say(f"Read back the uploaded log and record: {destination(lease) / run.stamp}")


def _may_fill(lease: Lease, folder: Path) -> bool:
    """It is new, or holds what this pod uploaded and `fab logs` read back."""
    if folder.is_symlink():
        return False
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return True
    if lease.rebuilt and not (folder / "run.json").exists():  # a job that failed to start leaves only its log
        return True
    pod_id = _recorded(folder, "rental", "pod_id")
    return any(pod_id == attempt.pod_id for attempt in lease.billing if attempt.pod_id)


def _recorded(folder: Path, *keys: str) -> object:
    """A value of the run's record, which the pod wrote."""
    try:
        with (folder / "run.json").open("rb") as file:
            return reduce(operator.getitem, keys, msgspec.json.decode(file.read(uploads.MAX_FILE_BYTES)))
    except (OSError, LookupError, TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        return None


def _same_disk(one: Path, other: Path) -> bool:
    devices = {next(each for each in (path, *path.parents) if each.exists()).stat().st_dev for path in (one, other)}
    return len(devices) == 1
