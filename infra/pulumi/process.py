"""One run of the Pulumi CLI."""

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from gpubench.errors import GpubenchError, Interrupted
from gpubench.infra.config import tools

# A CLI with its program and plugin takes about 250 MiB, so none of them is kept waiting for a boot.
_SLOTS = threading.BoundedSemaphore(4)
_OUR_DIAGNOSTICS = re.compile(r"^  gpubench:index:\w+ \(\w+\):\n((?:    .*\n)+)", re.MULTILINE)


class PulumiFailed(GpubenchError):
    """The CLI exited with an error."""


class NoStack(PulumiFailed):
    """The state has no stack of that name."""


class Locked(PulumiFailed):
    """Another update holds the stack's lock, or died holding it."""


def run(
    project: Path,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    cancelled: Callable[[], bool] = lambda: False,
    warn: Callable[[str], None] = lambda text: None,
) -> str:
    """The CLI's standard output. It has a session of its own, so that only we decide when it is interrupted.

    `warn` gets our plugin's warnings, which may be the only word of a lost run.
    """
    defaults = {"PULUMI_SKIP_UPDATE_CHECK": "true"}
    if "PULUMI_CONFIG_PASSPHRASE_FILE" not in os.environ:
        defaults["PULUMI_CONFIG_PASSPHRASE"] = ""
    program = tools.find("pulumi")
    while not _SLOTS.acquire(timeout=0.1):
        if cancelled():
            raise Interrupted("Interrupted.")
    try:
        process = subprocess.Popen(
            [program, "--non-interactive", "--color=never", *arguments],
            cwd=project,
            env={**defaults, **os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        output, errors = _wait(process, cancelled)
    finally:
        _SLOTS.release()
    for warning in re.findall(r"^    warning: (.*)", "".join(_OUR_DIAGNOSTICS.findall(output)), re.MULTILINE):
        warn(f"Warning: {warning}")
    if process.returncode:
        raise _failure(arguments[0], output, errors, process.returncode)
    return output


def _failure(verb: str, output: str, errors: str, status: int) -> PulumiFailed:
    """The Automation API names the cause. It cannot run the CLI for us: it has no way to interrupt or detach one."""
    from pulumi.automation import CommandResult, ConcurrentUpdateError, StackNotFoundError
    from pulumi.automation.errors import create_command_error

    cause, text = create_command_error(CommandResult(output, errors, status)), output + errors
    kind = {StackNotFoundError: NoStack, ConcurrentUpdateError: Locked}.get(type(cause), PulumiFailed)
    return kind(f"`pulumi {verb}` failed: {text[max(text.find('error:'), 0) :].strip()[:2000]}")


def select(project: Path, stack: str) -> bool:
    """Make it the stack that a bare `pulumi destroy` means. That works while an update holds the stack's lock."""
    try:
        run(project, "stack", "select", stack)
    except PulumiFailed:
        return False
    return True


def _wait(process: subprocess.Popen[str], cancelled: Callable[[], bool]) -> tuple[str, str]:
    while not cancelled():
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.1)
    process.send_signal(signal.SIGINT)
    return process.communicate()
