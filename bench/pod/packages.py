"""What a job needs installed: each set of dependencies gets its own environment, once a pod."""

import shutil
from pathlib import Path

from gpubench.bench.pod.needs import Needs
from gpubench.bench.pod.tree import Tree
from gpubench.files import write_whole
from gpubench.text import Say


def prepare(root: Path, needs: Needs, tree: Tree, env: dict[str, str], say: Say) -> Path:
    """Returns the environment's folder."""
    folder = root / "envs" / needs.key
    # A build leaves its products in the tree, so the mark lies there: another environment's build replaces both.
    mark, built = tree.marks / "projects", f"{needs.key} {needs.sources}"
    fresh = not (folder / "ready").exists()
    stale = bool(needs.projects) and not (mark.exists() and mark.read_text(encoding="utf-8") == built)
    if not (fresh or stale or needs.apt):
        return folder

    from gpubench.bench.pod import apt, installer  # they take as long to import as a repeated job takes to start

    apt.install(needs.apt, say)
    if needs.projects and (fresh or stale):
        mark.unlink(missing_ok=True)
    if fresh:
        shutil.rmtree(folder, ignore_errors=True)
        installer.Installer(root, needs, tree.folder, env, say).create()
        (folder / "ready").touch()
    elif stale:
        installer.Installer(root, needs, tree.folder, env, say).install()
    if needs.projects and not mark.exists():
        write_whole(mark, built)
    return folder
