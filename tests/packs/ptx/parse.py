"""PTX text as kernels: their parameters, variables and instructions."""

import re
from dataclasses import dataclass, field
from itertools import count

VARIABLE = re.compile(
    r"\.(param|shared|local|const|global)\s+(?:\.align\s+(\d+)\s+)?\.[a-z](\d+)\s+(?:\.ptr[.\w\s]*?\s\d+\s+)?"
    r"([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{?([^};]*))?"
)
STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")


@dataclass
class Variable:
    space: str
    align: int
    nbytes: int  # 0 for dynamic shared memory
    data: bytes = b""


@dataclass
class Instruction:
    text: str
    name: str  # such as "ld"
    words: list  # such as ["global", "v4", "u32"]
    operands: list  # a list for each {...} and [...]
    guard: str | None


@dataclass
class Function:
    variables: dict
    cluster: int
    instructions: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)


def parse(text):
    text = re.sub(r"//.*|^\s*\.(?:loc|file)\s.*", "", text, flags=re.M)
    outside, *entries = re.split(r"\.entry\s+", text)
    functions = {}
    for entry in entries:
        head, _, body = entry.partition("{")
        cluster = re.search(r"\.reqnctapercluster (\d+)", head)
        function = Function(_variables(outside) | _variables(head), int(cluster[1]) if cluster else 1)
        _read_body(function, body)
        functions[head.partition("(")[0].strip()] = function
    return functions


def _variables(text):
    found = {}
    for space, align, bits, name, length, values in (each.groups() for each in VARIABLE.finditer(text)):
        size = int(bits) // 8
        data = b"".join(int(each).to_bytes(size, "little") for each in values.split(",")) if values else b""
        found[name] = Variable(space, int(align or size), size * int(1 if length is None else length or 0), data)
    return found


def _read_body(function, body):
    scopes, numbers, jumps, at = [0], count(1), [], 0
    while scopes:
        match = STATEMENT.match(body, at)
        (brace, label, statement), at = match.groups(), match.end()
        if brace:
            scopes = [*scopes, next(numbers)] if brace == "{" else scopes[:-1]
        elif label:
            function.labels[scopes[-1], label] = len(function.instructions)
        elif statement.startswith("."):
            function.variables |= _variables(statement)
        else:
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.S).groups()
            operands = [
                OPERAND.findall(re.sub("[{} ]", "", each[1:-1])) if each[0] in "[{" else each
                for each in OPERAND.findall(rest)
            ]
            name, *words = opcode.split(".")
            function.instructions.append(Instruction(" ".join(statement.split())[:200], name, words, operands, guard))
            if name == "bra":
                jumps.append((scopes, operands))
    for scopes, operands in jumps:  # inline assembly repeats its labels
        operands[0] = next(
            function.labels[key] for each in scopes[::-1] if (key := (each, operands[0])) in function.labels
        )
