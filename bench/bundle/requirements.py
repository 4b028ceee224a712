"""Reading what pip reads, so that a mistake shows before anything is rented."""

import codecs
import posixpath
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpubench.bench.bundle.sources import Selection
from gpubench.errors import GpubenchError

MAX_FILE_BYTES = 8 << 20

SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
INDEXES = ("--index-url", "--extra-index-url", "--find-links")
WITH_VALUE = (*SHORT.values(), *INDEXES, "--trusted-host", "--no-binary", "--only-binary", "--config-settings", "-C")
PLAIN = ("--no-index", "--pre", "--no-deps", "--no-build-isolation", "--require-hashes", "--upgrade", "-U")
PLAIN_TOO = ("--force-reinstall", "--no-cache-dir")
# pip's own, which change nothing that uv does.
DROPPED = ("--prefer-binary", "--use-pep517", "--quiet", "-q", "--verbose", "-v", "--no-input", "--user")
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+]*://")
_PATH = re.compile(r"[.~/]|file:|[^@;=<>]*(/|\.(whl|zip|tar\.gz)$)")


@dataclass
class Reading:
    """What some requirements come to. Every path in it is a name in the bundle."""

    selection: Selection
    files: set[str] = field(default_factory=set)  # whose content decides what is installed
    projects: dict[str, tuple[bool, str]] = field(default_factory=dict)  # folders: whether editable, and the extras
    names: set[str] = field(default_factory=set)
    indexes: set[str] = field(default_factory=set)  # the options that say where packages come from

    def words(self, given: Iterable[str], folder: str, start: str, where: str, within: str = "") -> list[str]:
        """The words for an installer in `start`, less the projects. Paths in `given` lead from `folder`.

        A file that the file `within` names lies beside that one instead.
        """
        words, remaining = [], iter(given)
        for word in remaining:
            option, value = _option(word)
            if option in WITH_VALUE:
                if not (value := value or next(remaining, "")):
                    raise GpubenchError(f"{where}: {option} needs a value.")
            elif option in (*PLAIN, *PLAIN_TOO):
                words.append(option)
                continue
            elif option in DROPPED:
                continue
            elif option:
                raise GpubenchError(f"{where}: the option {option} is not one that a pod's installer takes.")
            self.indexes |= {option} & {*INDEXES}
            if option in ("--requirement", "--constraint") and not _URL.match(value):
                name = _joined(posixpath.dirname(within) or folder, value)
                self.read(name, folder, f"{where} names {value}, which")
                value = _relative(name, start)
            elif option == "--find-links" and not _URL.match(value) and not value.startswith(("/", "file:")):
                name = _joined(folder, value)
                self.files.update(each for each in self.selection.files if posixpath.dirname(each) == name)
                value = _relative(name, start)
            elif option in ("", "--editable") and not (
                value := self._package(value, bool(option), folder, start, where)
            ):
                continue
            words += [option, value] if option else [value]
        return words

    def read(self, name: str, folder: str, subject: str) -> None:
        """A requirements file, and those that it names."""
        if name in self.files:
            return
        lines = iter(enumerate(self.text(name, subject).splitlines(), 1))
        path = self.selection.files[self.selection.resolved(name)].path
        for number, line in lines:
            while line.endswith("\\") and not line.lstrip().startswith("#"):
                line = line[:-1] + next(lines, (0, ""))[1]
            line = re.sub(r"(^|\s)#.*|\s--(hash|config-settings)[= ]\S+", "", line).strip()
            where = f"{path}, line {number}"
            self.words(split(line, where), folder, folder, where, within=name)

    def text(self, name: str, subject: str) -> str:
        if not (file := self.selection.files.get(self.selection.resolved(name))):
            _, why = self.selection.left_out.get(name, ("", "is missing, ignored by git, or outside what is uploaded"))
            raise GpubenchError(f"{subject} would not reach the pod: it {why}.")
        self.files.add(name)
        if file.status.st_size > MAX_FILE_BYTES:
            raise GpubenchError(f"{file.path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
        data = Path(file.path).read_bytes()
        try:
            # PowerShell's `pip freeze >` writes UTF-16.
            return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        except UnicodeDecodeError:
            raise GpubenchError(f"{file.path} is not UTF-8 text; save it as UTF-8.") from None

    def require(self, text: str, where: str) -> Requirement:
        try:
            requirement = Requirement(text.replace("{cuda}", "12"))
        except InvalidRequirement as error:
            reason = str(error).splitlines()[0]
            raise GpubenchError(f"{where}: {text[:200]!r} is not a requirement. {reason}.") from None
        self.names.add(canonicalize_name(requirement.name))
        return requirement

    def _package(self, text: str, editable: bool, folder: str, start: str, where: str) -> str:
        """Empty for a project, which is noted instead."""
        if _URL.match(text) or "${" in text:
            return text
        path = text
        if not (editable or _PATH.match(text)):
            url = self.require(text, where).url or ""
            if not url.startswith(("file:", ".")):
                return text
            path = url
        found = re.fullmatch(r"(?:file:)?(.*?)(\[[^]]*\])?(?:#egg=.*|\s*;.*)?", path)
        assert found
        name = _joined(folder, found[1])
        if name in self.selection.files:
            self.files.add(name)
            return _relative(name, start) + (found[2] or "")
        if not any(f"{name}/{each}" in self.selection.files for each in ("pyproject.toml", "setup.py")):
            raise GpubenchError(f"{where}: {path} is no wheel or Python project among the files that are uploaded.")
        self.projects[name] = editable, found[2] or ""
        return ""


def split(line: str, where: str) -> list[str]:
    """A requirement may have spaces, as in `torch >= 2`. Options are split as a shell would."""
    try:
        return shlex.split(line) if line.lstrip().startswith("-") else [line.strip()] if line.strip() else []
    except ValueError as error:
        raise GpubenchError(f"{where}: {error}.") from None


def _option(word: str) -> tuple[str, str]:
    if word[:2] in SHORT:
        return SHORT[word[:2]], word[2:]
    return word.partition("=")[::2] if word.startswith("-") else ("", word)


def _joined(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def _relative(name: str, start: str) -> str:
    path = posixpath.relpath(name, start)
    return path if path.startswith(".") else f"./{path}"
