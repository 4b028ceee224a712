"""Invoke's parser, made strict: no word is dropped, and those after `--` reach the task as they were typed."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from invoke.exceptions import Exit, ParseError
from invoke.parser.argument import Argument
from invoke.parser.context import ParserContext
from invoke.program import Program
from invoke.tasks import Task

from gpubench.text import printable

WORDS = "words"  # the keyword that carries them
_HELP = ("--help", "-h")
_REFUSED = 2


class StrictTask(Task[Callable[..., None]]):
    takes_command = False


def parse_tasks(program: Any) -> None:
    """In place of `Program.parse_tasks`. A command line with none of our tasks is left to Invoke and Fabric."""
    typed = program.core.unparsed
    first = program.collection.tasks.get(typed[0]) if typed else None
    if isinstance(first, StrictTask) and any(word in _HELP for word in typed):
        # Invoke would take it for a positional argument, or stop for want of one.
        program.args.help.value, typed[:] = typed[0], []
    try:
        Program.parse_tasks(program)
    except ParseError as error:
        if isinstance(first, StrictTask) and str(error).startswith("No idea"):
            _check_repeats(program.parser.contexts[typed[0]], typed)
            hint = " Put a command of your own after `--`." * first.takes_command
            raise ParseError(f"{printable(str(error))}{hint} `{typed[0]} --help` lists the flags.") from None
        raise
    ours = [each for each in program.tasks if isinstance(program.collection[each.name], StrictTask)]
    if not ours or program.args.complete.value:
        return
    # Flags before the task are Fabric's to use, and `gpubench` has no use for any. The tasks refuse --dry themselves.
    core = program.core[0] if program.namespace else program.core_via_tasks
    if stray := [name for name, each in core.flags.items() if each.got_value and name not in ("--dry", "--help")]:
        raise ParseError(f"{ours[-1].name} has no flag {stray[0]}. `{ours[-1].name} --help` lists its flags.")
    for context, following in zip(program.tasks, program.tasks[1:], strict=False):
        if context in ours and program.collection[context.name].takes_command:
            raise ParseError(f"{context.name} takes no word {following.name!r}. Put a command of your own after `--`.")
    if "--" in program.argv:
        _give_command(program, tuple(program.argv[program.argv.index("--") + 1 :]))


def _check_repeats(context: ParserContext, typed: list[str]) -> None:
    """Invoke takes the second value for an unknown word."""
    for flag, count in Counter(word.partition("=")[0] for word in typed).items():
        if count > 1 and flag in context.flags and context.flags[flag].kind is str:
            raise _refusal(f"{flag} is given {count} times, and takes one value.")


def _give_command(program: Any, words: tuple[str, ...]) -> None:
    context = program.tasks[-1]
    if not getattr(program.collection[context.name], "takes_command", False):
        raise _refusal(f"{context.name} takes no command after `--`.")
    if not words or not words[0].strip():
        raise _refusal("The command after `--` is empty. Is a variable not set?")
    context.args[WORDS] = Argument(WORDS, default=words)
    program.core.remainder = ""  # Fabric would run it on its own hosts


def _refusal(why: str) -> Exit:
    return Exit(f"error: {printable(why)} Nothing was done.", code=_REFUSED)
