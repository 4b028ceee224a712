"""What the bundle asks of git: which commit this is, and the sources as they were at another."""

import subprocess
import tarfile
from pathlib import Path

from gpubench.errors import GpubenchError


def version(folder: Path) -> tuple[str | None, bool | None]:
    """The commit, and whether the tree differs from it. Both are None outside a repository."""
    status = _ask(folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=normal")
    if status is None:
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
    archive = into / "sources.tar"
    if _ask(root, "--literal-pathspecs", "archive", f"--output={archive}", commit, *map(str, names.values())) is None:
        raise GpubenchError(f"--against: git could not export {ref}.")
    try:
        with tarfile.open(archive) as tar:
            # Debian 12's Python has no filters. Git's own archive needs none, and its links are checked below.
            tar.extraction_filter = getattr(tarfile, "tar_filter", None)
            tar.extractall(into / "tree")
    except tarfile.TarError as error:
        raise GpubenchError(f"--against: {ref} cannot be unpacked: {error}") from error
    for path in (into / "tree").rglob("*"):
        if not (path.exists() and path.resolve().is_relative_to(into / "tree")):
            raise GpubenchError(f"--against: in {ref}, {path.name} is a link that leads out of the workload's folder.")
    return commit, {source: into / "tree" / name for source, name in names.items()}


def _ask(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments], capture_output=True, text=True, errors="surrogateescape", check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.rstrip("\n")
