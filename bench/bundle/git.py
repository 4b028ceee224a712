"""What the bundle asks of git: which files it does not ignore, which commit this is, and the sources at another."""

import fnmatch
import os
import subprocess
import tempfile
from pathlib import Path

from gpubench.errors import GpubenchError
from gpubench.text import one_line

CLUTTER = (".git", ".hg", ".venv", "__pycache__", ".DS_Store", ".mypy_cache", ".pytest_cache", ".ruff_cache")
# A hook that runs us has these set, to a repository that may not be the one in question.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Refused(GpubenchError):
    """Git ran, and said no."""


def top_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


def ignores(path: Path) -> bool:
    """Whether a repository holds the path and ignores it."""
    top = top_of(path.parent)
    return top is not None and _ask(top, "check-ignore", "--quiet", "--", f"./{path.relative_to(top)}") is not None


def files(folder: Path, wanted: bool = False) -> dict[str, bool]:
    """The names under the folder that git does not ignore, each with whether it is untracked.

    A submodule or another repository inside is one name. A `wanted` folder is listed although git ignores it.
    """
    listing = ["ls-files", "-zt", "--others", "--exclude-standard", *(f"--exclude={name}" for name in CLUTTER)]
    if top_of(folder) and not wanted:
        lines = _run(folder, *listing, "--cached").split("\0")
        return {line[2:].rstrip("/"): line[0] == "?" for line in lines if line}
    with tempfile.TemporaryDirectory(prefix="gpubench-") as empty:
        _run(Path(empty), "init", "--quiet", "--bare", "--template=")
        Path(empty, "inherited").write_bytes(b"\n".join(_inherited(folder)))
        listing = [f"--git-dir={empty}", "--work-tree=.", *listing, f"--exclude-from={empty}/inherited"]
        return {line[2:].rstrip("/"): True for line in _run(folder, *listing).split("\0") if line}


def _inherited(folder: Path) -> list[bytes]:
    """For a folder that its repository ignores: the repository's other rules, as they read from inside it."""
    if not (top := top_of(folder)):
        return []
    places = [(top, top / _run(top, "rev-parse", "--git-path", "info/exclude"))]
    places += [(each, each / ".gitignore") for each in reversed(folder.parents) if each.is_relative_to(top)]
    rules = []
    for place, path in places:
        for line in path.read_text("utf-8-sig", "surrogateescape").splitlines() if path.is_file() else []:
            rule, inside = line.strip().removeprefix("**/"), f"{folder.relative_to(place).as_posix()}/"
            if rule.lstrip("/").startswith(inside):
                rule = rule.lstrip("/")[len(inside) - 1 :]
            elif "/" in rule.rstrip("/"):
                continue
            if not (rule.startswith("!") or fnmatch.fnmatchcase("pack.toml", rule.strip("/"))):
                rules.append(os.fsencode(rule))
    return rules


def version(folder: Path) -> tuple[str | None, bool | None]:
    """The commit, and whether the tree differs from it. Both are None for a folder that no repository holds."""
    if not top_of(folder):
        return None, None
    status = _ask(folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=normal")
    if status is None:
        return None, None
    lines = status.splitlines()
    commit = next(line.split()[-1] for line in lines if line.startswith("# branch.oid"))
    return None if commit == "(initial)" else commit, any(not line.startswith("#") for line in lines)


class Export:
    """The sources as they were at a commit, written out as they are asked for."""

    def __init__(self, ref: str, workload: Path, into: Path) -> None:
        if not (top := top_of(workload)):
            raise GpubenchError(f"--against needs the workload in a git repository, and {workload} is in none.")
        commit = _ask(top, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        if commit is None:
            raise GpubenchError(f"--against: {top} has no commit {ref!r}. A shallow clone needs `git fetch` first.")
        self.ref, self.top, self.commit, self.tree = ref, top, commit, into / "tree"
        self.escaping: list[Path] = []  # links that lead out of the repository
        self._done: list[Path] = []

    def holds(self, path: Path) -> bool:
        name = f"{self.commit}:./{os.path.relpath(path, self.top)}".removesuffix("./.")
        return path.is_relative_to(self.top) and _ask(self.top, "rev-parse", "--verify", name) is not None

    def place(self, path: Path) -> Path:
        """Where the commit's version of a file or folder lies. What the commit lacks is taken as it is today."""
        if not self.holds(path):
            return path
        name = path.relative_to(self.top)
        if not any(map(name.is_relative_to, self._done)):
            self._done.append(name)
            _check_out(self.top, self.commit, name, self.tree)
            for link in [each for each in (self.tree / name, *(self.tree / name).rglob("*")) if each.is_symlink()]:
                if (target := Path(os.path.realpath(link))).is_relative_to(self.tree):
                    self.place(self.top / target.relative_to(self.tree))
                else:
                    self.escaping.append(link)
        return self.tree / name


def _check_out(top: Path, commit: str, name: Path, tree: Path) -> None:
    """Through an index of our own, since `git archive` drops submodules and whatever is marked export-ignore."""
    tree.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpubench-") as scratch:
        index = f"{scratch}/index"
        if _ask(top, "read-tree", "--no-sparse-checkout", commit, index=index) is None:
            raise GpubenchError(f"--against: git could not export {commit} of {top}. Fetch it there first.")
        lines = _run(top, "--literal-pathspecs", "ls-files", "-z", "--stage", "--", str(name), index=index)
        found = [(*line.split()[:2], line.partition("\t")[2]) for line in lines.split("\0") if line]
        names = "".join(f"{path}\0" for _, _, path in found)
        _run(top, "checkout-index", "--force", "-z", "--stdin", f"--prefix={tree}/", index=index, stdin=names)
    for mode, pinned, path in found:
        # One that was never checked out is empty on both sides.
        if mode == "160000" and (not (top / path).is_dir() or any((top / path).iterdir())):
            _check_out(top / path, pinned, Path(), tree / path)


def _ask(folder: Path, *arguments: str, index: str = "") -> str | None:
    try:
        return _run(folder, *arguments, index=index)
    except Refused:
        return None


def _run(folder: Path, *arguments: str, index: str = "", stdin: str = "") -> str:
    env = {name: value for name, value in os.environ.items() if name not in _REDIRECTS}
    env |= {"GIT_INDEX_FILE": index} if index else {}
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments], input=os.fsencode(stdin), capture_output=True, env=env
        )
    except FileNotFoundError:
        raise GpubenchError("Git says which files are ignored and must stay here, and it is not installed.") from None
    if done.returncode:
        raise Refused(f"Git cannot read {folder}: {one_line(done.stderr.decode(errors='replace'))[:500]}")
    return os.fsdecode(done.stdout).rstrip("\n")
