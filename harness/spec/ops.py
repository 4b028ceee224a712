"""The adapter that makes a pack of a file of ops, or of KernelBench problems. It reads them, and runs none."""

import ast
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.files import read_typed
from gpubench.harness.spec.bare import root_of
from gpubench.harness.spec.manifest import SILENCE_S, Manifest, Stage
from gpubench.harness.spec.settings import Settings

MAX_SOURCE_BYTES = 4 << 20
MAX_PROBLEMS = 2000
# For the quote: starting PyTorch and one hang, then each case, and each compile by torch.compile or nvcc.
START_MINUTES = 3.0
CASE_MINUTES = 0.05
COMPILE_MINUTES = 0.25
EXTENSION_MINUTES = 1.5
UNKNOWN_VALUES = 4  # taken for a parameter whose list is not written out

SETTINGS = {
    "compile": "no leaves out torch.compile",
    "timeout": f"seconds that one call or compile may take (default: {SILENCE_S:g})",
    "seed": "of the inputs and weights (default: a new one for each run)",
}
_NOT_PARAMETERS = {"reference", "candidates", "writes", "bytes", "flops", "rtol", "atol", "signed"}
_PROBLEM_NAMES = {"Model", "get_inputs", "get_init_inputs"}


@dataclass(frozen=True)
class Problem:
    name: str
    path: Path
    candidate: Path | None


@dataclass(frozen=True)
class Sources:
    path: Path  # a file of ops, a problem, or a folder of problems
    candidate: Path | None
    problems: list[Problem]  # none for a file of ops

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


@dataclass(frozen=True)
class Options:
    compile: bool
    timeout: int
    seed: int

    @classmethod
    def of(cls, given: Settings) -> "Options":
        settings = Settings({key.lower(): value for key, value in given.items()})
        return cls(
            settings.choice("compile", "yes", ("yes", "no", "true", "false", "1", "0")) in ("yes", "true", "1"),
            settings.integer("timeout", int(SILENCE_S), 1, 86400),
            settings.integer("seed", int.from_bytes(os.urandom(4), "big"), 0, 2**32 - 1),
        )


def find(path: Path, candidate: Path | None) -> Sources | None:
    """None if `path` is neither a Python file nor a folder of problems."""
    if path.suffix.lower() == ".py" and not path.is_dir():
        if _defines(tree := _parse(path)) >= _PROBLEM_NAMES:
            files = [path]
        elif _declarations(tree):
            if candidate:
                raise GpubenchError(f"--candidate is for KernelBench problems. {path} names its own candidates.")
            return Sources(path.resolve(), None, [])
        else:
            raise GpubenchError(
                f"{path} has no function under @gpubench.op, nor a KernelBench problem's Model, get_inputs and "
                f"get_init_inputs. To run it as a script: fab run -- python {path.name}"
            )
    elif (path / "pack.toml").exists():
        return None
    elif not (files := _files_with(path, _PROBLEM_NAMES)):
        namesake = path / f"{path.resolve().name}.py"  # as `fab new` writes it
        return find(namesake, candidate) if namesake.is_file() else None
    names = {each: each.relative_to(path if path.is_dir() else path.parent).with_suffix("") for each in files}
    matches = _candidates(names, candidate) if candidate else {}
    problems = [Problem(name.as_posix(), each.resolve(), matches.get(each)) for each, name in names.items()]
    return Sources(path.resolve(), candidate and candidate.resolve(), problems)


def manifest_for(sources: Sources, root: Path | None, settings: Settings) -> Manifest:
    options = Options.of(settings)
    running = [each for each in sources.problems if each.candidate or not sources.candidate]
    cases = len(running) or sum(map(_cases, _declarations(_parse(sources.path))))
    built = [each.candidate for each in running if each.candidate] if running else [sources.path]
    extensions = sum("cpp_extension" in read_typed(each, MAX_SOURCE_BYTES) for each in built)
    minutes = cases * (CASE_MINUTES + COMPILE_MINUTES * options.compile) + extensions * EXTENSION_MINUTES
    return Manifest(
        name=sources.path.stem[:100] or "ops",
        description="KernelBench problems" if sources.problems else "Ops",
        root=os.path.relpath(root or root_of(sources.folder), sources.folder),
        settings=SETTINGS,
        stages=[Stage(name="raw", timeout=options.timeout)],
        pip=["torch", "ninja"],  # PyTorch builds extensions with ninja
        pip_cuda=["cupti-python=={cuda}.*"],
        image="pytorch",
        minutes=min(1440, START_MINUTES + minutes),
    )


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(read_typed(path, MAX_SOURCE_BYTES), path)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise GpubenchError(f"{path} is not valid Python: {error}.") from None


def _defines(tree: ast.Module) -> set[str]:
    names = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    return names | {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}


def _declarations(tree: ast.Module) -> list[ast.Call]:
    names = {"op"} | {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.name == "op"}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func).rpartition(".")[2] in names]


def _cases(call: ast.Call) -> int:
    def count(value: ast.expr) -> int:
        if isinstance(value, ast.List | ast.Tuple):
            return len(value.elts)
        return 1 if isinstance(value, ast.Constant | ast.Attribute) else UNKNOWN_VALUES

    return math.prod(count(each.value) for each in call.keywords if each.arg not in _NOT_PARAMETERS)


def _files_with(folder: Path, names: set[str]) -> list[Path]:
    """In the folder and in those directly under it, as KernelBench's levels are, with 2 before 10."""
    files = sorted(
        (each for each in (*folder.glob("*.py"), *folder.glob("[!.]*/*.py")) if not each.name.startswith(".")),
        key=lambda each: re.sub(r"\d+", lambda number: number[0].zfill(9), each.as_posix()),
    )
    if len(files) > MAX_PROBLEMS:
        raise GpubenchError(f"{folder} has more than the limit of {MAX_PROBLEMS} Python files. Name a smaller folder.")
    # By their text, so that a generated candidate with a syntax error fails its own row and stops nothing.
    texts = ((each, each.read_bytes()) for each in files if each.is_file() and each.stat().st_size <= MAX_SOURCE_BYTES)
    return [each for each, text in texts if all(re.search(rf"(class|def) +{name}\b".encode(), text) for name in names)]


def _candidates(names: dict[Path, Path], given: Path) -> dict[Path, Path]:
    """By the same path, else by the same level and number."""
    if not given.is_dir():
        if len(names) > 1:
            raise GpubenchError(f"--pack has {len(names)} problems, so --candidate must be a folder, not {given}.")
        if "ModelNew" not in _defines(_parse(given)):
            raise GpubenchError(f"{given} defines no ModelNew, which is what a KernelBench candidate is.")
        return dict.fromkeys(names, given.resolve())
    files = {each.relative_to(given).with_suffix(""): each for each in _files_with(given, set())}
    numbers = {each: _numbers(each) for each in files.values()}
    matches = {}
    for problem, name in names.items():
        level, number = _numbers(problem)
        near = [each for each, its in numbers.items() if number and its[1] == number and level in (its[0] or level, "")]
        found = [files[name]] if name in files else near
        if len(found) > 1:
            raise GpubenchError(f"Both {found[0]} and {found[1]} could be the candidate for {name}. Keep one.")
        if found:
            matches[problem] = found[0].resolve()
    if len(set(matches.values())) < len(matches):
        raise GpubenchError(f"A file of {given} fits problems of several levels. Put it in a folder such as level1.")
    if not matches:
        raise GpubenchError(f"No file of {given} has a problem's name or number, such as {name.name}.py.")
    return matches


def _numbers(path: Path) -> tuple[str, str]:
    """Of `level1/19_ReLU.py`, or of `level_1_problem_19_sample_0_kernel.py` as KernelBench's own scripts name it."""
    level = re.search(r"level_?(\d+)", f"{path.name} {path.resolve().parent.name}", re.IGNORECASE)
    number = re.search(r"(?:^|problem_)0*(\d+)", path.name)
    return level[1] if level else "", number[1] if number else ""
