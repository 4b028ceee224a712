"""One command pack in one run: its set-up, its build and its run line, and what a failure of each means."""

import math
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpubench.harness.command import metrics, prepare
from gpubench.harness.command.outputs import unshare
from gpubench.harness.command.reader import MAX_OUTPUT_BYTES, tail
from gpubench.harness.command.shell import Listener, Outcome, run_line
from gpubench.harness.command.workspace import Tree, Workspace
from gpubench.harness.faults import Failure, Skip
from gpubench.harness.record.detail import Detail
from gpubench.harness.record.journal import MAX_OUTPUT_BYTES as MAX_TRANSCRIPT_BYTES
from gpubench.harness.record.journal import Journal
from gpubench.harness.spec import runs
from gpubench.harness.spec.request import Pack
from gpubench.masking import Mask

# With no card to ask, a build can still be tried for the oldest architecture that the clouds commonly rent.
FALLBACK_ARCH = "sm_80"
SKIP_STATUS = 77  # as in Automake, CTest and Meson
TAIL_BYTES = 8000

_WITHHELD = ("RUNPOD_API_KEY", "VAST_API_KEY", "CONTAINER_API_KEY", "GPUBENCH_UPLOAD_KEY", "GPUBENCH_CONTEXT")
_GPU_COMPILERS = re.compile(r"\b(?:nvcc|hipcc)\b")
_MISSING = re.compile(r"([\w.+-]+): (?:command not found|No such file or directory)|No module named '([\w.]+)'")
_NO_GPU = re.compile(
    r"no (?:cuda|rocm|hip|nvidia|gpu)[\w -]*(?:device|driver|gpu)|no gpu|driver version is insufficient|libcuda\.so"
    r"|not compiled with cuda|0 active drivers|cuda.?error.?(?:no.?device|insufficient)|nvidia-smi",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Surroundings:
    """What every command of one run shares."""

    files: Path
    variables: Mapping[str, str]  # that describe the device and the profile
    journal: Journal
    secrets: tuple[str, ...]  # their values
    tree: Tree | None
    tick: Callable[[], None]  # called while a line runs


class Ran(NamedTuple):
    outcome: Outcome
    tail: str
    output: bytes  # empty if there was no room for it
    stdout: bytes


class Job:
    def __init__(self, pack: Pack, around: Surroundings) -> None:
        assert pack.manifest.command
        self.pack, self.command, self.around = pack, pack.manifest.command, around
        self.slug = re.sub(r"[^\w-]", "_", pack.name)[:50]
        self.space = Workspace(pack, self.slug, around.tree, around.files.parent)
        self.bare = pack.origin == "command"
        self._has_gpu = around.variables["GPUBENCH_DEVICE_KIND"] != "cpu"
        self._log = around.journal.log
        self._set_up = False
        self._refused: dict[str | None, Failure | Skip] = {}  # by the build's variables; None for all

    def prepare(self, given: Mapping[str, str], varying: Mapping[str, str]) -> Detail:
        """`given` are the run's variables, and `varying` the stage's and the parameters. No failure is tried twice."""
        variables = {**prepare.named_variables(self.pack.folder, self.command.build or "", varying), **given}
        if refusal := self._refused.get(None) or self._refused.get(repr(variables)):
            raise refusal
        try:
            if not self._set_up:
                self.space.open()
            unshare(self.space, self._log)
            if not self._set_up and (line := self.command.setup):
                run = partial(self._prepare_line, "setup", line, self.environment(given))
                if not prepare.set_up(self.space, line, self.environment({}), given, run):
                    self._log(f"{self.pack.name}: already set up")
            self._set_up = True
            return self._build(self.command.build, variables) if self.command.build else {}
        except (Failure, Skip) as error:
            self._refused[repr(variables) if self._set_up else None] = error
            raise

    def _build(self, line: str, variables: Mapping[str, str]) -> Detail:
        env = self.environment(variables)
        # `make` can tell neither a product that came with the sources nor one built with other variables.
        env["MAKEFLAGS"] = f"-B {env.get('MAKEFLAGS', '')}".strip()
        inputs = {**prepare.named_variables(self.space.folder, line, self.around.variables), **variables}
        inputs["CUDA_ARCH"] = env["CUDA_ARCH"]
        seconds = prepare.build(self.space, line, env, inputs, partial(self._prepare_line, "build", line, env))
        # A CUDA program that ignores its errors would print a figure even with no card.
        if not self._has_gpu and _GPU_COMPILERS.search(line):
            raise Skip(f"it builds (for {env['CUDA_ARCH']}), but this machine has no GPU to run it on")
        shown = re.sub(r"\$(?:CUDA_ARCH\b|\{CUDA_ARCH\})", lambda _: env["CUDA_ARCH"], line)
        return {"compile": shown, "build_ms": seconds * 1e3}

    def _prepare_line(self, key: str, line: str, env: Mapping[str, str]) -> None:
        self._log(f"{self.pack.name}: {'building' if key == 'build' else 'setting up'}")
        self.judge(key, self.run(key, line, env, runs.timeout_s(self.pack.manifest, key)), [0])

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        env |= {**self.around.variables, **self.space.variables}
        env["CUDA_ARCH"] = env.get("CUDA_ARCH") or FALLBACK_ARCH
        return {"PYTHONUNBUFFERED": "1", **env, **variables, "GPUBENCH_OUT": str(self.around.files)}

    def run(
        self,
        key: str,
        line: str,
        env: Mapping[str, str],
        timeout_s: float,
        room: int = 0,
        needed: bool = False,
        tick: Callable[[], None] = lambda: None,
    ) -> Ran:
        """Output that fits in `room` is kept for reading. If that is `needed`, a line that prints more is stopped."""
        journal, deadline = self.around.journal, math.inf if self.bare else time.monotonic() + timeout_s
        self.around.files.mkdir(exist_ok=True)
        transcript = None if self.bare else self.around.files / f"{self.slug}-{key}.txt"
        kept, stdout, last = bytearray(), bytearray(), bytearray()
        masks = [Mask(self.around.secrets), Mask(self.around.secrets)]

        def show(data: bytes) -> None:
            journal.output(data)
            last[:] = (last + data[-TAIL_BYTES:])[-TAIL_BYTES:]
            if transcript:
                with suppress(OSError), transcript.open("ab") as file:  # a full disk must not cost the figure
                    file.write(data[: max(0, MAX_TRANSCRIPT_BYTES - file.tell())])

        def hear(data: bytes, apart: bool = False) -> None:
            show(masks[apart].feed(data))
            if len(kept) <= room:
                kept.extend(data)
                stdout.extend(data if apart else b"")

        def watch() -> str | None:
            journal.tick()
            tick()
            self.around.tick()
            if time.monotonic() > deadline:
                return f"did not end within {timeout_s:g} s; raise `minutes` or `timeout`"
            return too_much()

        def too_much() -> str | None:
            limit = f"printed more than the limit of {MAX_OUTPUT_BYTES >> 20} MiB; use a file in $GPUBENCH_OUT"
            return limit if needed and len(kept) > room else None

        apart = partial(hear, apart=True) if key == "run" and self.command.results == "-" else None
        held = [self.space.scratch.hold] if self.space.scratch else []
        try:
            outcome = run_line(line, self.space.folder, env, Listener(hear, watch, apart), held)
        finally:
            show(b"".join(each.flush() for each in masks))
            journal.end_line()
        outcome = outcome._replace(stopped=outcome.stopped or too_much())
        return Ran(outcome, metrics.visible(last), bytes(kept) if len(kept) <= room else b"", bytes(stdout))

    def judge(self, key: str, ran: Ran, accepted: list[int]) -> None:
        """Raises Failure, or Skip where the machine and not the pack explains it."""
        outcome = ran.outcome
        if outcome.code in accepted and not outcome.stopped:
            return
        if self.bare:
            raise Failure(f"{'The command' if key == 'run' else '--setup'} {outcome}.")
        if not outcome.stopped and (lack := self._lack(key, ran)):
            raise Skip(lack)
        raise Failure(f"pack.toml: `{key}` {outcome} (see files/{self.slug}-{key}.txt){tail(ran.tail)}")

    def _lack(self, key: str, ran: Ran) -> str | None:
        """A mistyped command is a failure, and no lack."""
        manifest = self.pack.manifest
        if ran.outcome.code == SKIP_STATUS:
            return ran.tail.strip().rpartition("\n")[2][:200] or f"`{key}` exited with status {SKIP_STATUS}"
        brings = manifest.apt or manifest.image or manifest.pip or manifest.pip_cuda or manifest.pip_rocm
        for program, module in _MISSING.findall(ran.tail):
            if _GPU_COMPILERS.fullmatch(program) and not shutil.which(program, path=self.environment({})["PATH"]):
                return f"`{key}` needs {program}, which this machine lacks"
            if brings and not self._has_gpu and (module or f"{program}: command not found" in ran.tail):
                return f"`{key}` needs {program or module}, which this machine lacks; a pod gets the pack's packages"
        if key == "run" and not self._has_gpu and _NO_GPU.search(ran.tail):
            return "`run` needs a GPU, and this machine has none"
        return None
