"""What the bundle asks of git: which commit this is, and the sources as they were at another."""

import os
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

from gpubench.errors import GpubenchError


def version(folder: Path) -> tuple[str | None, bool | None]:
    """The commit, and whether the tree differs from it. Both are None for a folder that no repository holds."""
    status = _ask(folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=normal")
    if status is None or _ask(folder, "check-ignore", "--quiet", "pack.toml") is not None:
        return None, None
    lines = status.splitlines()
    commit = next(line.split()[-1] for line in lines if line.startswith("# branch.oid"))
    return None if commit == "(initial)" else commit, any(not line.startswith("#") for line in lines)


def export(ref: str, workload: Path, sources: list[Path], into: Path) -> tuple[str, dict[Path, Path]]:
    """Writes those `sources` that `ref` holds under `into`. Returns its commit, and where each of them now is."""
    top = _ask(workload, "rev-parse", "--show-toplevel")
    if top is None:
        raise GpubenchError(f"--against needs the workload in a git repository, and {workload} is in none.")
    root = Path(top).resolve()
    commit = _ask(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    if commit is None:
        raise GpubenchError(f"--against: {root} has no commit {ref!r}. A shallow clone needs `git fetch` first.")

    def held(path: Path) -> bool:
        if not path.is_relative_to(root):
            return False
        return _ask(root, "cat-file", "-e", f"{commit}:./{path.relative_to(root).as_posix()}") is not None

    if not held(workload):
        raise GpubenchError(f"--against: {workload} is not in {ref}, so there is no older version to measure.")
    names = {source: source.relative_to(root) for source in sources if held(source)}
    tree, wanted = into / "tree", set(names.values())
    done: set[Path] = set()
    while wanted:
        _unpack(root, commit, wanted, tree)
        done |= wanted
        targets = {link: Path(os.path.realpath(link)) for link in tree.rglob("*") if link.is_symlink()}
        for link, target in targets.items():
            if not target.is_relative_to(tree):
                raise GpubenchError(f"--against: in {ref}, {link.name} is a link that leads out of the repository.")
        wanted = {target.relative_to(tree) for target in targets.values()}
        wanted = {name for name in wanted if not any(map(name.is_relative_to, done)) and held(root / name)}
    return commit, {source: tree / name for source, name in names.items()}


def _unpack(root: Path, commit: str, names: set[Path], tree: Path) -> None:
    """With the submodules among them, which `git archive` leaves empty."""
    paths = sorted(map(str, names))
    with tempfile.NamedTemporaryFile() as archive:
        if _ask(root, "--literal-pathspecs", "archive", f"--output={archive.name}", commit, *paths) is None:
            raise GpubenchError(f"--against: git could not export {commit} of {root}. Fetch it there first.")
        try:
            with tarfile.open(archive.name) as tar:
                # Debian 12's Python has no filters. Git's own archive needs none, and its links are checked later.
                tar.extraction_filter = getattr(tarfile, "tar_filter", None)
                tar.extractall(tree)
        except tarfile.TarError as error:
            raise GpubenchError(f"--against: {commit} cannot be unpacked: {error}") from error
    listing = _ask(root, "--literal-pathspecs", "ls-tree", "-rz", commit, "--", *paths) or ""
    for pinned, name in re.findall(r"(?:^|\0)160000 commit (\w+)\t([^\0]+)", listing):
        if not (root / name).is_dir() or any((root / name).iterdir()):  # one never checked out is empty on both sides
            _unpack(root / name, pinned, {Path()}, tree / name)


def _ask(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments], capture_output=True, text=True, errors="surrogateescape", check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.rstrip("\n")
