"""Command packs: build a user's program in a scratch copy, run it, and read its figures. See docs/packs.md."""

import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gpubench.harness.command.reader import Output, check_output, failed_rows, read_rows, tail
from gpubench.harness.command.shell import Outcome, run_line
from gpubench.harness.faults import Failure, Skip
from gpubench.harness.record.schema import ALL, Measurement
from gpubench.harness.spec.manifest import Manifest
from gpubench.harness.spec.request import Pack
from gpubench.harness.spec.settings import Settings

# With no card to ask, a build can still be tried for the oldest architecture that the clouds commonly rent.
FALLBACK_ARCH = "sm_80"

_KEYS = ("RUNPOD_API_KEY", "VAST_API_KEY", "CONTAINER_API_KEY", "GPUBENCH_UPLOAD_KEY")
_GPU_COMPILERS = re.compile(r"\b(?:nvcc|hipcc)\b")
_MISSING = re.compile(r"([\w.+-]+): (?:command not found|No such file or directory)|No module named '([\w.]+)'")
_NO_GPU = re.compile(
    r"no (?:cuda|rocm|hip|nvidia|gpu)[\w -]*(?:device|driver|gpu)|no gpu|driver version is insufficient|libcuda\.so"
    r"|not compiled with cuda|0 active drivers|cuda.?error.?(?:no.?device|insufficient)|nvidia-smi",
    re.IGNORECASE,
)


def run_command(
    pack: Pack,
    settings: Settings,
    environment: Mapping[str, str],
    out: Path,
    log: Callable[[str], None],
    clock: Callable[[], float],
) -> Iterable[Measurement]:
    """Every metric's rows, failed ones too. Raises Skip where this machine lacks what the pack needs."""
    manifest = pack.manifest
    try:
        with _built(pack, settings, environment, out, log) as job:
            started = clock()
            rows = read_rows(manifest, [Output(_checked(job, index), clock()) for index in range(manifest.repeat)])
    except Failure as error:
        return failed_rows(manifest, error)
    for row in rows:
        row.detail |= {"started": started, "ended": clock(), "seconds": clock() - started}
        if job.build_line:
            row.detail["compile"] = job.build_line
    return rows


def gate_command(
    pack: Pack, settings: Settings, environment: Mapping[str, str], out: Path, log: Callable[[str], None]
) -> Measurement:
    """One run, judged by its exit status and its `pass` line. Raises Failure or Skip."""
    with _built(pack, settings, environment, out, log) as job:
        _checked(job, 0)
    passes = job.command.passes
    checks = ["it exited with status 0", *([f"it printed {passes}"] if passes else [])]
    row = Measurement(stage="gate", pack=pack.name, case=ALL, status="ok", value=len(checks), unit="checks")
    row.detail = {"checks": checks, "checked": bool(passes)}
    return row


@contextmanager
def _built(
    pack: Pack, settings: Settings, environment: Mapping[str, str], out: Path, log: Callable[[str], None]
) -> Iterator["_Job"]:
    out = out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpubench-command-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch).resolve() / "pack"
        _copy(pack.folder, folder, out)
        job = _Job(pack.manifest, folder, _environment(settings, environment, out), out, log)
        job.build()
        yield job


def _checked(job: "_Job", index: int) -> str:
    text = job.run(index)
    check_output(job.command, text)
    return text


class _Job:
    def __init__(self, manifest: Manifest, folder: Path, env: dict[str, str], out: Path, log: Callable[[str], None]):
        assert manifest.command
        self.manifest, self.command, self.folder, self.env, self.log = manifest, manifest.command, folder, env, log
        self.has_gpu = env.get("GPUBENCH_DEVICE_KIND") != "cpu"
        self.transcripts = out / re.sub(r"[^A-Za-z0-9_-]", "_", manifest.name)
        self.build_line = re.sub(
            r"\$(?:CUDA_ARCH\b|\{CUDA_ARCH\})", lambda _: env["CUDA_ARCH"], self.command.build or ""
        )

    def build(self) -> None:
        if not self.command.build:
            return
        self.log(f"{self.manifest.name}: building")
        # A bundle's files all have one date, so `make` would take any product that came along for a fresh one.
        self._shell("build", self.command.build, MAKEFLAGS=f"-B {self.env.get('MAKEFLAGS', '')}".strip())
        # A CUDA program that ignores its errors would print a figure even with no card.
        if not self.has_gpu and _GPU_COMPILERS.search(self.command.build):
            raise Skip(f"it builds (for {self.env['CUDA_ARCH']}), but this machine has no GPU to run it on")

    def run(self, index: int) -> str:
        self.log(f"{self.manifest.name}: run {index + 1} of {self.manifest.repeat}")
        return self._shell("run", self.command.run)

    def _shell(self, key: str, line: str, **env: str) -> str:
        timeout_s = self.manifest.timeout or 60 * self.manifest.minutes
        transcript = Path(f"{self.transcripts}-{key}.txt")
        outcome = run_line(line, self.folder, self.env | env, timeout_s, transcript, self.log)
        if not outcome.code and not outcome.stopped:
            return outcome.text
        if not outcome.stopped and (lack := self._lack(key, outcome)):
            raise Skip(lack)
        how = outcome.stopped or _ending(outcome.code)
        raise Failure(f"pack.toml: `{key}` {how} (see files/{transcript.name}){tail(outcome.text)}")

    def _lack(self, key: str, outcome: Outcome) -> str | None:
        """What the machine lacks, where that and not the pack explains a failure. A mistyped command is a failure."""
        tail, manifest = outcome.text[-4000:], self.manifest
        brings = manifest.apt or manifest.image or manifest.pip or manifest.pip_cuda or manifest.pip_rocm
        for program, module in _MISSING.findall(tail):
            if _GPU_COMPILERS.fullmatch(program) and not shutil.which(program, path=self.env["PATH"]):
                return f"`{key}` needs {program}, which this machine lacks"
            if brings and not self.has_gpu and (module or f"{program}: command not found" in tail):
                return f"`{key}` needs {program or module}, which this machine lacks; a pod gets the pack's packages"
        if key == "run" and not self.has_gpu and _NO_GPU.search(tail):
            return "`run` needs a GPU, and this machine has none"
        return None


def _environment(settings: Settings, environment: Mapping[str, str], out: Path) -> dict[str, str]:
    env = {name: value for name, value in {**os.environ, **environment}.items() if name not in _KEYS}
    # `python` must be the one that has the pack's `pip` packages.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    env["CUDA_ARCH"] = env.get("CUDA_ARCH") or FALLBACK_ARCH
    return {"PYTHONUNBUFFERED": "1", **env, **settings, "GPUBENCH_OUT": str(out)}


def _copy(source: Path, target: Path, out: Path) -> None:
    """Files keep their times, for `make`, but not a read-only mode."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        return [
            path.name
            for path in paths
            if path.name in (".git", ".venv", "__pycache__")
            or not path.exists()
            or path in (out, out.parent, target.parent)
        ]

    try:
        shutil.copytree(source, target, ignore=ignored)
        for path in (target, *target.rglob("*")):
            path.chmod(path.stat().st_mode | 0o200)
    except OSError as error:
        raise Failure(f"could not copy {source} to build it: {str(error)[:400]}") from error


def _ending(code: int) -> str:
    number = -code if code < 0 else code - 128  # the shell's way to report a signal
    if 0 < number < signal.SIGSYS:
        return f"was killed: {signal.strsignal(number)}"
    return f"exited with status {code}"
