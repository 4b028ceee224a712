"""Each step runs the `gpubench` command under the job's own HOME, whose leases are then this job's pods alone."""

import hashlib
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO

import requests

from gpubench.bench.action import github
from gpubench.bench.commands.task import ExitCode
from gpubench.errors import GpubenchError
from gpubench.harness.record import markdown
from gpubench.text import one_line

KEYS = ("RUNPOD_API_KEY", "VAST_API_KEY")
MAX_SUMMARY_CHARS = 250_000  # GitHub takes 1 MiB
FILES = {
    "html": "report.html",
    "bencher": "bencher.json",
    "customBiggerIsBetter": "customBiggerIsBetter.json",
    "customSmallerIsBetter": "customSmallerIsBetter.json",
}
HEADINGS: dict[int, str] = {
    ExitCode.OK: "✅ passed",
    ExitCode.FAILED: "❌ a check or a stage failed",
    ExitCode.SLOWER: "❌ slower",
    ExitCode.UNDECIDED: "⚠️ undecided",
    ExitCode.WRONG_ANSWER: "❌ a wrong answer",
    ExitCode.NO_STOCK: "⚠️ no card was in stock",
}


def main(step: str) -> int:
    job = Path(os.environ["JOB"])
    try:
        return {"measure": measure, "end": end, "publish": publish}[step](job)
    except GpubenchError as error:
        github.annotate("error", str(error))
        (job / "error").write_text(str(error), encoding="utf-8")
        return ExitCode.ERROR


def measure(job: Path) -> int:
    flags = [f"--{name}={value}" for name in ("stacks", "pack", "suite") if (value := _input(name))]
    try:
        more = shlex.split(_input("arguments"))
    except ValueError as error:
        raise GpubenchError(f"The input `arguments` cannot be read: {error}.") from None
    # Jobs of a matrix measure other things, and each has a comment and an artifact of its own.
    identity = [os.environ.get(name, "") for name in ("GITHUB_WORKFLOW", "GITHUB_JOB")] + flags + more
    identity.append(os.path.relpath(".", os.environ["GITHUB_WORKSPACE"]))
    (job / "key").write_text(hashlib.sha256(repr(identity).encode()).hexdigest()[:12])
    flags += [f"--budget={_input('budget')}"] if _input("budget") else []
    flags += _comparison(job)
    with (job / "result.md").open("w") as result:
        status, last_line = _gpubench(job, "run", "--yes", "--format=md", *flags, *more, stdout=result)
    (job / "status").write_text(str(status))
    github.append("GITHUB_OUTPUT", f"status={status}")
    if status and not _read(job / "result.md"):
        (job / "error").write_text(last_line, encoding="utf-8")
    return status


def end(job: Path) -> int:
    """Runs even after a cancelled or killed measurement."""
    status, _ = _gpubench(job, "down")
    if not status:
        (job / "ended").touch()
    if any(_environment(job).get(name) for name in KEYS):
        status = _gpubench(job, "reap", "--expired", "--yes")[0] or status
    return status


def publish(job: Path) -> int:
    folder, key = job / "artifact", _read(job / "key") or job.name
    folder.mkdir(exist_ok=True)
    for format, name in FILES.items():
        if _gpubench(job, "report", f"--format={format}", f"--out={folder / name}")[0]:
            break  # there is no run
    artifact = f"gpubench-{key}-{os.environ.get('GITHUB_RUN_ATTEMPT', '1')}"
    text = _summary(job, artifact if (folder / FILES["html"]).exists() else None)
    (folder / "summary.md").write_text(text, encoding="utf-8")
    github.append("GITHUB_OUTPUT", f"folder={folder}\nartifact={artifact}")
    github.append("GITHUB_STEP_SUMMARY", github.shortened(text, MAX_SUMMARY_CHARS))
    if (pull_request := github.event().get("pull_request")) and (token := _input("github-token")):
        try:
            github.comment(token, int(pull_request["number"]), key, text)
        except requests.RequestException as error:
            github.annotate("warning", f"No comment was made: {error}. Has the job `pull-requests: write`?")
    return ExitCode.OK


def _summary(job: Path, artifact: str | None) -> str:
    status, error = _read(job / "status"), _read(job / "error")
    heading = HEADINGS.get(int(status or ExitCode.ERROR), "❌ an error" if error else "⚠️ it did not finish")
    if status == "0" and (job / "note").exists():
        heading = "✅ measured"
    blocks = [
        f"## gpubench: {heading}",
        markdown.escape(one_line(error or _read(job / "note"))),
        _read(job / "result.md"),
    ]
    if not (job / "ended").exists():
        blocks.append("**⚠️ A pod of this job may bill until its deadline.** `gpubench reap` ends it now.")
    elif not _read(job / "result.md"):
        blocks.append("No pod of this job is billing.")
    run = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}".format_map(os.environ)
    commit = (github.event().get("pull_request") or {}).get("head", {}).get("sha") or os.environ["GITHUB_SHA"]
    kept = f", with the report in the artifact `{artifact}`" if artifact else ""
    return "\n\n".join(filter(None, [*blocks, f"For {commit}. [The log]({run}){kept}."])) + "\n"


def _comparison(job: Path) -> list[str]:
    """Its flags. Where there is nothing to compare with, the work is only measured, and the summary says so."""
    base, work = _base(), _input("pack") or _input("suite")
    commit = base and _fetched(base)
    if commit and work and Path(work).exists() and _git("ls-tree", commit, "--", os.path.relpath(work)) == "":
        commit, why = None, f"{work} is new"
    else:
        why = "there is no earlier commit, and the input `against` names none"
    if not commit:
        (job / "note").write_text(f"Nothing was compared: {why}.", encoding="utf-8")
        return []
    limit = _input("fail-if-slower")
    return [f"--against={commit}", *[f"--fail-if-slower={limit}"] * bool(limit)]


def _base() -> str | None:
    if named := _input("against"):
        return named
    event = github.event()
    if pull_request := event.get("pull_request"):
        # The checkout is a merge into the base branch's tip, which may be newer than the event's `base`.
        header = (_git("cat-file", "commit", "HEAD") or "").partition("\n\n")[0]
        parents = [line.removeprefix("parent ") for line in header.splitlines() if line.startswith("parent ")]
        return parents[0] if parents[1:] == [pull_request["head"]["sha"]] else str(pull_request["base"]["sha"])
    return before if (before := event.get("before", "")).strip("0") else None


def _fetched(revision: str) -> str:
    """A checkout is shallow by default, and lacks the base."""
    if found := _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"):
        return found
    depth = ["--depth=1"] if _git("rev-parse", "--is-shallow-repository") == "true" else []
    fetched = _git("fetch", "--quiet", "--no-tags", *depth, "--end-of-options", "origin", revision) is not None
    if fetched and (found := _git("rev-parse", "FETCH_HEAD^{commit}")):
        return found
    raise GpubenchError(f"Cannot fetch {revision} to compare with. Run actions/checkout first, with `fetch-depth: 0`.")


def _git(*arguments: str) -> str | None:
    done = subprocess.run(["git", *arguments], stdout=subprocess.PIPE, text=True, errors="replace")
    return None if done.returncode else done.stdout.strip()


def _environment(job: Path) -> dict[str, str]:
    home = job / "home"
    home.mkdir(exist_ok=True)
    kept = {name: value for name, value in os.environ.items() if not name.startswith("INPUT_")}
    return (
        {"GIT_CONFIG_GLOBAL": str(Path.home() / ".gitconfig")}  # where checkout marks the folder as safe
        | kept
        | {name: _input(name) for name in KEYS if _input(name)}
        # A state that a team shares would hold other people's stacks.
        | {"HOME": str(home), "PULUMI_BACKEND_URL": f"file://{home}/.gpubench/state?create_dir=true"}
    )


def _gpubench(job: Path, *words: str, stdout: IO[str] | None = None) -> tuple[int, str]:
    """Its exit status, and the last line of its errors. A cancelled job's signal is passed on to it."""
    command = [str(Path(sys.executable).with_name("gpubench")), *words]
    last_line = ""
    with (
        github.commands_stopped(),
        subprocess.Popen(
            command,
            env=_environment(job),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process,
    ):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: process.send_signal(number))
        # On standard output, so that it stays between the two lines that stop the runner's commands.
        for line in process.stderr or ():
            print(line, end="", flush=True)
            last_line = line.strip() or last_line
    return (process.returncode if process.returncode >= 0 else ExitCode.INTERRUPTED.value), last_line


def _input(name: str) -> str:
    return os.environ.get(f"INPUT_{name.upper().replace('-', '_')}", "").strip()


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace").strip() if path.exists() else ""
