"""`fab check`: run a pack here from the bundle that a pod would get, and say what that did not show."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from msgspec import structs
from rich.console import Console

from gpubench.bench.bundle import workload
from gpubench.bench.commands.task import ExitCode
from gpubench.bench.results.figures import joined
from gpubench.bench.results.table import literal
from gpubench.bench.results.tall import some
from gpubench.bench.results.terminal import show, show_rows
from gpubench.bench.setup.tools import opencl_works
from gpubench.errors import GpubenchError
from gpubench.harness.record.row import unmatched
from gpubench.harness.record.schema import FORMAT, Measurement, Run, load
from gpubench.harness.spec.manifest import Manifest
from gpubench.harness.spec.request import Pack, Plan, Request
from gpubench.text import plain, printable


def check_run(request: Request, project: Path, keep: Path | None) -> ExitCode:
    request = structs.replace(request, profile=request.profile or "quick")
    with (
        workload.prepared(request, project, snapshot=False) as work,
        tempfile.TemporaryDirectory(prefix="gpubench-check-") as scratch,
    ):
        plan, packed = work.plan, work.bundle
        root, out = Path(scratch, "bundle"), keep.resolve() if keep else Path(scratch, "run")
        if (out / "run.json").exists():
            raise GpubenchError(f"{out} already holds a run. Give --out a new folder.")
        # From the bundle, so that a file which .gitignore would keep from the pod is missed here first.
        packed.archive.write_tarball(Path(scratch, "bundle.tar.gz"))
        shutil.unpack_archive(Path(scratch, "bundle.tar.gz"), root)
        for notice in work.notices():
            print(printable(notice))
        print(printable(f"Trying {plan.suite.name} on this machine..."), flush=True)
        command = [sys.executable, "-m", "harness", "run", f"--out={out}", *packed.argv]
        with subprocess.Popen(
            command, cwd=root, env=os.environ | work.secrets, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as harness:
            try:
                complaint = harness.communicate()[1].decode(errors="replace")
            finally:
                harness.terminate()  # it ends its stage and the stage's commands
                harness.wait()
        if not (out / "run.json").exists():
            raise GpubenchError(complaint.strip().removeprefix("error: ")[-2000:] or "The harness left no record.")
        run = load(out / "run.json")
    return _verdict(run, plan, packed.manifests, harness.returncode, kept=bool(keep))


def _verdict(run: Run, plan: Plan, manifests: list[Manifest], code: int, kept: bool) -> ExitCode:
    for row in run.measurements:
        missing = re.match(r"ModuleNotFoundError: No module named '(\w+)", row.reason or "")
        if missing and any(_may_bring(pack, missing[1]) for pack in plan.packs.values()):
            row.status = "skipped"
        elif missing:
            row.reason = f"{row.reason}. Name its package in `pip`; if one there brings it, install that here to check"
    if not run.device:
        return _conclude([], [f"everything but the manifest: {run.reason}"])
    if any(row.status == "ok" and row.stage != "gate" for row in run.measurements):
        show(run)
    elif code and run.device.get("backend") == "opencl" and _has_kernels(plan) and not opencl_works():
        raise GpubenchError("This machine's OpenCL compiles no kernel at all. `gpubench setup` installs one that does.")
    if code not in (0, 1):
        raise GpubenchError(run.reason or f"The harness stopped with status {code}.")
    # A gate's row repeats the reason of its variant's.
    skipped = [row for row in run.measurements if row.status == "skipped"]
    told = {row.reason for row in skipped if row.stage != "gate"}
    unchecked = [
        f"{joined([row.pack, row.variant], ' ')}: {row.reason}"
        for row in skipped
        if row.stage != "gate" or row.reason not in told
    ]
    unchecked += unmatched(run, plan.users_columns)
    if run.device.get("kind") == "cpu":
        unchecked.append("its speed on a GPU")
        if _has_kernels(plan):
            unchecked.append(
                "that a card's Vulkan driver takes its kernels"
                if run.device["backend"] == "vulkan"
                else "that its kernels compile as CUDA; here they ran as OpenCL"
            )
    if any(each.ops for each in plan.packs.values()):
        unchecked.append("installing PyTorch and the file's dependencies")
    for each in (pack.manifest for pack in plan.packs.values() if not pack.ops):
        if needs := joined([*each.pip, *each.pip_cuda, *each.pip_rocm, *each.apt, each.image], ", "):
            unchecked.append(f"installing {needs}")
    result = _conclude(run.measurements, unchecked + _without_pass(manifests))
    if result and not kept:
        print("Add --out DIR to keep the whole log and the program's output.")
    return result


def _has_kernels(plan: Plan) -> bool:
    return any(not each.manifest.command and not each.ops for each in plan.packs.values())


def _may_bring(pack: Pack, module: str) -> bool:
    """Whether a pod would have a module that this machine lacks. A file of ops gets its project's dependencies."""
    manifest = pack.manifest
    named = any(plain(module) in plain(each) for each in (*manifest.pip, *manifest.pip_cuda, *manifest.pip_rocm))
    return named or bool(manifest.image) or pack.origin != "manifest"


def check_log(plan: Plan, log: Path) -> ExitCode:
    from gpubench.harness.command.reader import read_log

    manifests = [pack.manifest for pack in plan.packs.values()]
    if len(manifests) > 1 or not manifests[0].command:
        raise GpubenchError("--log needs --pack, with a pack that has a [command].")
    rows = read_log(manifests[0], log)
    if any(row.status == "ok" for row in rows):
        show_rows(Run(format=FORMAT, measurements=rows), Console(), samples=True)
    return _conclude(rows, ["the build and run lines: nothing was run", *_without_pass(manifests)])


def _without_pass(manifests: list[Manifest]) -> list[str]:
    return [
        f"the answers of {each.name}: it has no `pass` line"
        for each in manifests
        if each.command and not each.command.passes
    ]


def _conclude(rows: list[Measurement], unchecked: list[str]) -> ExitCode:
    console = Console(soft_wrap=True)
    failures = defaultdict(list)
    for row in rows:
        if row.status == "failed" and row.role == "own":
            failures[row.pack, row.reason].append(joined([row.case, row.variant], " "))
    for (pack, reason), cases in failures.items():
        # A reason that is the whole pack's needs no case.
        which = (
            f", {some(list(dict.fromkeys(cases)), 0)}"
            if any(row.status == "ok" and row.stage != "gate" for row in rows)
            else ""
        )
        console.print(literal(f"FAILED {pack}{which}: {reason}", "red"))
    if failures:
        return ExitCode.FAILED
    ran = any(row.status == "ok" for row in rows)
    console.print(
        literal(
            "OK, as far as this machine can tell." if ran else "The manifest is valid, but nothing was measured here.",
            "bold",
        )
    )
    for what in dict.fromkeys(unchecked):
        console.print(literal(f"Could not check: {what}", "yellow"))
    return ExitCode.OK
