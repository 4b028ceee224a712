"""The `task` decorator: a Fabric task with the shared workload flags, clean errors and an exit code."""

from __future__ import annotations

import enum
import functools
import inspect
import io
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from invoke.exceptions import Exit
from invoke.parser.context import to_flag

from gpubench.bench.commands.parser import WORDS, StrictTask
from gpubench.errors import GpubenchError
from gpubench.harness.backends import BACKENDS
from gpubench.text import printable

if TYPE_CHECKING:
    from gpubench.harness.spec.request import Request


class ExitCode(enum.IntEnum):
    OK = 0
    FAILED = 1  # a gate, check or stage failed, or a row did not arrive
    ERROR = 2  # bad input, or the command could not do its work
    SLOWER = 3
    UNDECIDED = 4
    WRONG_ANSWER = 5
    NO_STOCK = 6
    INTERRUPTED = 130


WORKLOAD_FLAGS = {
    "suite": "A suite's name or file (default: igneum).",
    "pack": "One pack, by name or folder, instead of a suite.",
    "profile": "quick, standard or full (default: standard; quick on a CPU).",
    "backend": f"{' or '.join(BACKENDS)} (default: the best that the device has).",
    "device": "The device's number, where there are several.",
    "only": "Measure only this case.",
    "label": "Text to keep in the record.",
    "set": "KEY=VALUE for the packs. May be repeated.",
    "env": "NAME=VALUE, or NAME from this shell: a variable for set-up, build and run. Recorded. May be repeated.",
    "secret": "NAME of a variable in this shell. Its value is passed on, and stored nowhere. May be repeated.",
    "setup": "A shell line to run once on the pod, before a command after `--`.",
    "fetch": "GLOB: of the files that the run makes in its folder, download only these. May be repeated.",
    "include": "GLOB: upload these although git ignores them or they look like credentials. May be repeated.",
    "candidate": "For a KernelBench problem: your solution's file, or a folder of them.",
}
REPEATED_FLAGS = ("set", "env", "secret", "fetch", "include")

# A folder that is no project has no fabfile and no Pulumi.yaml.
_WITHOUT_PROJECT = {
    r"(?:(?<=: )|(?<=`))fab(?= [a-z])": "gpubench",
    # `down` does not wait for a long download, so it is no way to keep results.
    r" and run `pulumi destroy -s \S+`; the guard keeps trying too": ": the guard keeps trying, and then ends the pod",
    r"pulumi destroy -s": "gpubench down --stack",
    r"pulumi up -s": "gpubench run --stacks",
}


def say(text: str) -> None:
    with suppress(OSError, UnicodeError):  # a reader that has gone must not stop a copy or a teardown
        print(worded(text), flush=True)


def worded(text: str) -> str:
    """One of our messages, printable, with its hints in commands that work in this folder."""
    from gpubench.infra.config import projects

    with suppress(OSError):
        if re.search("fab |pulumi ", text) and projects.is_hidden(projects.find()):
            for pattern, replacement in _WITHOUT_PROJECT.items():
                text = re.sub(pattern, replacement, text)
    return printable(text)


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    try:
        answer = input(f"{question} [y/N] ")
    except (EOFError, OSError):  # no terminal to answer from
        answer = ""
        say("")
    if answer.strip().casefold() not in ("y", "yes"):
        raise GpubenchError("Nothing was done. To go ahead without being asked, add --yes.")


def chosen_stack(spelling: str) -> str:
    """The stack that `--stack` names, or else the only one that is up."""
    from gpubench.infra.config import settings
    from gpubench.infra.rental import rentals, store

    if spelling:
        return spelling if store.of_stack(spelling) else settings.find_stack(settings.project_root(), spelling)
    if len(live := rentals.live()) != 1:
        raise GpubenchError(f"Name a stack with --stack. Up now: {', '.join(live) or 'none'}.")
    return live[0]


def project_folder() -> Path:
    """The folder that holds `results`. Reading them, or trying a pack, makes no hidden project."""
    from gpubench.infra.config import projects

    return projects.results_here().parent


def warn_left_out(damaged: list[str]) -> None:
    for problem in dict.fromkeys(damaged):
        print(f"warning: left out: {problem}", file=sys.stderr)


def task(body: Callable[..., int | None] | None = None, **options: Any) -> Any:
    """Use as `@task` or `@task(help={...})`, with Invoke's options.

    The function takes the context first and may return an exit code. A parameter named `request` becomes the
    workload flags on the command line, and receives them and any words after `--` as one `Request`. One named
    `command` receives those words as a shell line.
    """
    if body is None:
        return functools.partial(task, **options)
    # No default is empty to Invoke, so that an empty value is always one that was typed.
    parameters = {
        name: each.replace(default=None) if each.default == "" else each
        for name, each in inspect.signature(body).parameters.items()
    }
    takes_request = parameters.pop("request", None) is not None
    if takes_request:
        for flag in WORKLOAD_FLAGS:
            parameters[flag] = inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, default=None)
        options["help"] = WORKLOAD_FLAGS | options.get("help", {})
        options["iterable"] = [*REPEATED_FLAGS, *options.get("iterable", [])]
    # Other tasks, and Pulumi, take --stack; Invoke would answer it with "No idea what '--stack' is!".
    takes_stacks = "stacks" in parameters
    if takes_stacks:
        parameters["stack"] = inspect.Parameter("stack", inspect.Parameter.KEYWORD_ONLY, default=None)
        options["help"] = options.get("help", {}) | {"stack": "The same as --stacks."}

    @functools.wraps(body)
    def guarded(*args: Any, **flags: Any) -> None:
        # Invoke turns this off, which would have every lazily imported library compiled again on every command.
        sys.dont_write_bytecode = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # cron's locale has no accents
        try:
            if args[0].config.run.dry:
                raise GpubenchError("--dry is Fabric's, and would hold nothing back here. `fab cost` rents nothing.")
            flags = _given(flags)
            from gpubench.infra.config.tools import use_projects_programs

            use_projects_programs()
            words = flags.pop(WORDS, ())
            if takes_request:
                flags["request"] = _request({flag: flags.pop(flag, None) for flag in WORKLOAD_FLAGS}, words)
            elif words and flags.setdefault("command", shlex.join(words)) != shlex.join(words):
                raise GpubenchError("Give --command or words after `--`, not both.")
            if takes_stacks:
                flags["stacks"] = ",".join(filter(None, [flags.get("stacks"), flags.pop("stack", None)]))
            code = body(*args, **flags)
        except BrokenPipeError:
            raise Exit(code=ExitCode.ERROR.value) from None
        except (GpubenchError, OSError) as error:
            raise Exit(f"error: {worded(str(error))}", code=ExitCode.ERROR.value) from None
        except KeyboardInterrupt:
            raise Exit("Interrupted.", code=ExitCode.INTERRUPTED.value) from None
        if code:
            raise Exit(code=int(code))

    guarded.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    made = StrictTask(guarded, **{"auto_shortflags": False, **options})
    made.takes_command = takes_request or "command" in parameters
    return made


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    """An empty value is most often a variable that was never set, and must not mean the default: every pod, say."""
    for name, value in flags.items():
        values = value if isinstance(value, list) else [value]
        if name != "label" and any(isinstance(each, str) and not each.strip() for each in values):
            raise GpubenchError(f"{to_flag(name)} is empty. Is a variable not set? Nothing was done.")
    return {name: value for name, value in flags.items() if value is not None}


def _request(flags: dict[str, Any], command: tuple[str, ...]) -> Request:
    from gpubench.harness.spec.request import Request

    device = flags["device"]
    if device is not None and not device.isdecimal():
        raise GpubenchError(f"--device takes a number such as 0, not {device!r}.")
    flags.update({name: tuple(flags[name] or ()) for name in REPEATED_FLAGS}, device=int(device) if device else None)
    return Request(**flags, command=command)
