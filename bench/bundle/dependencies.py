"""What a workload needs installed: a manifest's lists, or what a bare command's project or script declares."""

import dataclasses
import hashlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import tomli
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gpubench.bench.bundle.requirements import Reading, split
from gpubench.bench.bundle.sources import Selection
from gpubench.bench.pod.needs import Needs
from gpubench.bench.pod.store import Entry
from gpubench.errors import GpubenchError
from gpubench.harness.spec.manifest import Manifest

NO_SETUP = "none"  # as --setup, it leaves what the project declares uninstalled
MINORS = range(10, 16)  # of the Pythons that the harness runs on
USUAL_MINOR = 12  # the nearest to this is fetched: a newer one often lacks wheels
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
# Editing these never calls for building an editable project again.
NOT_BUILT = (".py", ".md", ".rst", ".ipynb", ".sh", ".yaml", ".yml", ".json", ".csv", ".log", ".png")
PURE_BACKENDS = ("setuptools", "hatchling", "flit_core", "poetry", "uv_build")
_BUILD_STEP = re.compile(r"ext-modules|cmdclass|force-include|hooks\.(?!vcs)|poetry\.build|setuptools.rust|\nbuild *=")
ON_TORCH = {"torch", "torchvision", "torchaudio", "lightning", "pytorch-lightning", "accelerate", "timm", "peft"}
_IMPORTS_TORCH = re.compile(r"^\s*(import|from) torch\b", re.MULTILINE)
_INLINE = re.compile(r"^# /// script\n((?:#(?: .*)?\n)*?)# ///$", re.MULTILINE)  # PEP 723
# The first word of each command of a line, and the module of `python -m`.
_PROGRAM = re.compile(r"(?:(?:^|[;&|(])\s*(?:env\s+)?(?:\w+=\S*\s+)*|\s-m\s+)([\w-]+)")
_WORD = re.compile(r"[^\s;&|<>()'\"=]+")


class Placed(NamedTuple):
    """A pack, with paths as they are in the bundle."""

    manifest: Manifest
    folder: str
    root: str
    line: str | None  # for one without a pack.toml: its command, or the name of its file


def needs(packs: list[Placed], selection: Selection, entries: Mapping[str, Entry], tree: str) -> Needs:
    found, reading = Needs(), Reading(selection)
    found.folder = next((pack.folder for pack in packs if pack.folder.startswith("user/")), ".")
    for pack in packs:
        try:
            if pack.line is not None:
                _add_declared(pack, reading, found)
        except GpubenchError as error:
            way_out = f"\n--setup {NO_SETUP} runs the command with nothing installed." if pack.manifest.command else ""
            raise GpubenchError(f"{error}{way_out}") from None
    lists = dict.fromkeys((pack.folder, pack.manifest.name, tuple(pack.manifest.pip)) for pack in packs)
    for folder, name, lines in lists:
        where = f"`pip` of the pack {name}"
        found.pip += reading.words((w for line in lines for w in split(line, where)), folder, found.folder, where)
    found.indexes = sorted(reading.indexes)
    for pack in packs:
        found.apt += [name for name in pack.manifest.apt if name not in found.apt]
        for key, optional in (("pip_cuda", found.pip_cuda), ("pip_rocm", found.pip_rocm)):
            where = f"`{key}` of the pack {pack.manifest.name}"
            given = [split(line, where) for line in getattr(pack.manifest, key)]
            # An option holds for the whole list. Without one, each package may fail alone.
            if any(word.startswith("-") for words in given for word in words):
                given = [[word for words in given for word in words]]
            each = (reading.words(words, pack.folder, found.folder, where) for words in given)
            optional += [words for words in each if words and words not in optional]
    _add_projects(reading, found, entries)

    setups = [(pack.folder, line) for pack in packs if pack.manifest.command and (line := pack.manifest.command.setup)]
    for folder, line in setups:
        _note_named(line, folder, reading)
    found.torch |= bool(found.build_with or ON_TORCH & reading.names)
    files = {name: entries.get(selection.resolved(name)) for name in sorted(reading.files)}
    # An editable project, which a set-up may also install, points into one tree.
    shared = dataclasses.replace(found, folder=found.folder if files else "", sources="", apt=[], torch=False)
    found.key = _digest([dataclasses.asdict(shared), files, setups, tree if setups or found.projects else ""])
    return found


def _add_declared(pack: Placed, reading: Reading, found: Needs) -> None:
    """A script's own dependencies, else those of the nearest folder that states any."""
    files, words = reading.selection.files, _WORD.findall(pack.line or "")
    scripts = [posixpath.normpath(f"{pack.folder}/{word}") for word in words if word.endswith(".py")]
    for name in (each for each in scripts if each in files):
        with open(files[name].path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(1 << 20)
        found.torch |= bool(_IMPORTS_TORCH.search(text))
        if inline := _INLINE.search(text):
            table = _toml(re.sub(r"(?m)^# ?", "", inline[1]), files[name].path)
            found.pip += _listed(table.get("dependencies", []), files[name].path, reading)
            found.pythons = _pythons(table, files[name].path)
            return
    programs = set(_PROGRAM.findall(pack.line or ""))
    for folder in map(str, (PurePosixPath(pack.folder), *PurePosixPath(pack.folder).parents)):
        if _add_project_files(folder, programs, reading, found) or folder == pack.root:
            return


def _add_project_files(folder: str, programs: set[str], reading: Reading, found: Needs) -> bool:
    """Besides the usual ones, any list of extras that has a program of the command, such as pytest."""
    selection = reading.selection
    known = selection.files.keys() | selection.links.keys() | selection.left_out.keys()
    lists = [name for name in [f"{folder}/requirements.txt"] if name in known]
    project = f"{folder}/pyproject.toml"
    where = selection.files[project].path if project in selection.files else project
    table = _toml(reading.text(project, project), where) if project in known else {}
    reading.files.discard(project)  # its settings for other tools must not cost a new environment
    metadata, groups = _table(table, "project", where), _table(table, "dependency-groups", where)
    buildable = "build-system" in table or f"{folder}/setup.py" in selection.files
    declared = _listed(metadata.get("dependencies", []), where, reading)
    declared += _listed(list(_group(groups, "dev")), where, reading)
    for name in lists:
        reading.read(name, folder, name.removeprefix("user/"))

    extras = [*_table(metadata, "optional-dependencies", where).values(), *(list(_group(groups, n)) for n in groups)]
    for extra in sorted(extras, key=lambda each: len(str(each))):
        trial = Reading(selection)
        if _listed(extra, where, trial) and programs & (trial.names - reading.names):
            declared += _listed(extra, where, reading)
    others = re.compile(rf"{re.escape(folder)}/(?:[\w-]*requirements[\w.-]*|requirements/[\w.-]+)\.txt")
    for name in sorted(filter(others.fullmatch, selection.files)):
        with suppress(GpubenchError):
            (trial := Reading(selection)).read(name, folder, name)
            if programs & (trial.names - reading.names):
                reading.read(name, folder, name)
                lists.append(name)

    if not (lists or metadata or declared or buildable):
        return False
    found.folder, found.pythons = folder, _pythons(metadata, where)
    found.pip += [word for name in lists for word in ("-r", posixpath.relpath(name, folder))] + declared
    # Without these, a package of the user's own would be looked for on PyPI.
    if "sources" in _table(_table(table, "tool", where), "uv", where):
        found.pip += ["-r", "pyproject.toml"]
        reading.files.add(project)
    if buildable or "dependencies" in metadata.get("dynamic", ()):
        reading.projects.setdefault(folder, (True, ""))
    return True


def _add_projects(reading: Reading, found: Needs, entries: Mapping[str, Entry]) -> None:
    built: dict[str, Entry | None] = {}
    for folder, (editable, extras) in reading.projects.items():
        path = posixpath.relpath(folder, found.folder)
        found.projects += [*(["-e"] if editable else []), (path if path.startswith(".") else f"./{path}") + extras]
        names = {each: name for each in PROJECT_FILES if (name := f"{folder}/{each}") in reading.selection.files}
        texts = {each: reading.text(name, name) for each, name in names.items()}
        where = f"{folder.removeprefix('user/')}/pyproject.toml"
        table = _toml(texts.get("pyproject.toml", ""), where)
        system = _table(table, "build-system", where)
        _listed(_table(table, "project", where).get("dependencies", []), where, reading)
        tools = _listed(system.get("requires", ["setuptools", "wheel"]), where, trial := Reading(reading.selection))
        if "torch" in trial.names or _IMPORTS_TORCH.search(texts.get("setup.py", "")):
            found.build_with += [*tools, "torch"]
        if re.search("setuptools[-_]scm|hatch-vcs", "".join(texts.values())):  # the pod has no .git to ask
            found.env["SETUPTOOLS_SCM_PRETEND_VERSION"] = "0.0.0"
        inside = {name: entry for name, entry in entries.items() if name.startswith(f"{folder}/")}
        built |= _build_inputs(inside, system, texts) if editable else inside
    found.sources = _digest(built) if built else ""


def _build_inputs(files: dict[str, Entry], system: dict[str, Any], texts: dict[str, str]) -> dict[str, Entry | None]:
    """Those files that an editable install depends on: by their content, or with None, only by being there."""
    settings, backend = "".join(texts.values()), str(system.get("build-backend", "setuptools"))
    if re.search("(?i)cython|mypyc", settings):
        return dict(files)
    if "setup.py" in texts or not backend.startswith(PURE_BACKENDS) or _BUILD_STEP.search(settings):
        return {name: None if name.endswith(NOT_BUILT) else entry for name, entry in files.items()}
    return dict.fromkeys(["", *(name for name in files if name.endswith("/__init__.py"))])


def _note_named(line: str, folder: str, reading: Reading) -> None:
    """The files that a set-up line names, with the requirements that those name."""
    for name in (posixpath.normpath(f"{folder}/{word.partition('[')[0]}") for word in _WORD.findall(line)):
        named = [
            each for each in (name, *(f"{name}/{file}" for file in PROJECT_FILES)) if each in reading.selection.files
        ]
        for each in named:
            trial = Reading(reading.selection)
            with suppress(GpubenchError):  # it may be anything
                if each.endswith((".txt", ".in")):
                    trial.read(each, folder, each)
            reading.files |= {each, *trial.files}
            reading.names |= trial.names


def _group(groups: dict[str, Any], name: str) -> Iterator[Any]:
    others = {key: value for key, value in groups.items() if key != name}
    for each in groups.get(name, []):
        yield from _group(others, each.get("include-group", "")) if isinstance(each, dict) else [each]


def _listed(value: Any, where: str, reading: Reading) -> list[str]:
    if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        raise GpubenchError(f"{where}: dependencies must be a list of strings.")
    for each in value:
        reading.require(each, where)
    return list(value)


def _pythons(table: dict[str, Any], where: str) -> list[int]:
    """In the order of preference, should the image's not be among them."""
    wanted = str(table.get("requires-python", ""))
    try:
        allowed = SpecifierSet(wanted)
    except InvalidSpecifier:
        raise GpubenchError(f"{where}: requires-python = {wanted!r} is not a range of versions.") from None
    minors = [minor for minor in MINORS if any(f"3.{minor}.{patch}" in allowed for patch in range(30))]
    if not minors:
        raise GpubenchError(f"{where} asks for Python {wanted}, and a pod needs 3.10 or later.")
    return [] if len(minors) == len(MINORS) else sorted(minors, key=lambda minor: abs(minor - USUAL_MINOR))


def _toml(text: str, where: str) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise GpubenchError(f"{where}: {error}") from None


def _table(parent: dict[str, Any], key: str, where: str) -> dict[str, Any]:
    if not isinstance(table := parent.get(key, {}), dict):
        raise GpubenchError(f"{where}: `{key}` must be a table.")
    return table


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
