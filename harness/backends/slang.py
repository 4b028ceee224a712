"""Kernel text as Slang takes it: the few spellings of C that it lacks, and an entry point for each kernel."""

import re
from collections.abc import Sequence
from pathlib import Path

PRELUDE = Path(__file__).with_name("prelude.slang")
MODULE = "kernels"
ENTRY = "gpubench_main"
ARGUMENT = "gpubench_argument_"  # and its index

# What no macro can do. Each keeps the line count, so that Slang's messages name the user's own lines.
_RESPELT = {
    r"\bconst\b(?=[\w \t]*\*)|(?<=\*)[ \t]*const\b": "",  # Slang refuses it on a pointer
    r"(?m)^([ \t]*)#pragma[ \t]+unroll[ \t]+1\b": r"\1[loop]",
    r"(?m)^([ \t]*)#pragma[ \t]+unroll\b[^/\n]*(?:/(?!/)[^/\n]*)*": r"\1[unroll]",
    r'_Pragma\("unroll"\)': "[unroll]",
    r"\bunsigned[ \t]+char\b": "u8",
    r"\bunsigned[ \t]+short(?:[ \t]+int)?\b": "u16",
    r"\bunsigned(?:[ \t]+long)+(?:[ \t]+int)?\b|\bsize_t\b": "u64",
    r"\bunsigned(?:[ \t]+int)?\b": "u32",
    r"\blong(?:[ \t]+long)?(?:[ \t]+int)?\b": "i64",
    # In Slang, 1L and 0.1 have 32 bits.
    r"(?i)(?<![\w.])(0x[\da-f]+|\d+)(u?)l(u?)\b": r"\1\2\3ll",
    r"(?i)(?<![\w.])((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+)(?![\w.])": r"\1l",
}

_ERROR = re.compile(
    r"error\[E\d+\]: (?P<title>.*)\n *--> (?P<place>.*)\n(?:.*\|.*\n)*?(?: *\| *\^+ *(?P<detail>.*)\n|-+')"
)
_ENTRY_POINT = """
import {module};

[shader("compute")]
[numthreads({threads}, 1, 1)]
void {entry}(uint3 gpubench_local : SV_GroupThreadID, uint3 gpubench_group : SV_GroupID, {parameters}) {{
    gpubench_thread = gpubench_local.x;
    gpubench_block = gpubench_first + gpubench_group.x;
    gpubench_threads = {threads};
    gpubench_blocks = gpubench_all;
    {name}({arguments});
}}
"""


def respell(text: str) -> str:
    parts = re.split(r"(?m)^(#line .*)", text)  # which hold the files' names
    for pattern, replacement in _RESPELT.items():
        parts[::2] = [re.sub(pattern, replacement, part) for part in parts[::2]]
    return "".join(parts)


def entry_point(name: str, types: Sequence[str], threads: int) -> str:
    """A block's size is part of a Vulkan program. `gpubench_first` lets several dispatches make up one grid."""
    arguments = [f"{ARGUMENT}{index}" for index in range(len(types))]
    parameters = [*map("{} {}".format, types, arguments), "uint gpubench_first", "uint gpubench_all"]
    return _ENTRY_POINT.format(
        module=MODULE,
        entry=ENTRY,
        name=name,
        threads=threads,
        parameters=", ".join(f"uniform {each}" for each in parameters),
        arguments=", ".join(arguments),
    )


def reason(log: str) -> str:
    """Slang's errors with their places, without its warnings and the lines that every failure ends with."""
    errors = _ERROR.finditer(log)
    lines = (f"{each['place']}: {each['detail'] or each['title']}" for each in errors)
    return "\n".join(dict.fromkeys(lines)) or log.rpartition("RHI messages:")[2].strip()
