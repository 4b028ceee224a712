"""What a job needs installed: each set of dependencies gets its own environment, once a pod."""

import shutil
from pathlib import Path

from gpubench.bench.pod.needs import Needs
from gpubench.bench.pod.tree import Tree
from gpubench.files import write_whole
from gpubench.text import Say


def prepare(root: Path, needs: Needs, tree: Tree, env: dict[str, str], say: Say) -> tuple[Path, dict[str, str]]:
    """The environment's folder, and the variables that the job needs besides."""
    if not needs.vulkan:
        return _environment(root, needs, tree, env, say), {}

    from concurrent.futures import ThreadPoolExecutor

    from gpubench.bench.pod import installer, vulkan

    if not vulkan.has_driver(env):
        return _environment(root, needs, tree, env, say), {}
    with ThreadPoolExecutor(1) as pool:  # apt and uv each wait for their own servers
        system = pool.submit(vulkan.install_libraries, say)
        if needs.apt:  # two of apt cannot run at once
            system.result()
        folder = _environment(root, needs, tree, env, say)
        installer.Installer(root, needs, tree.folder, env, say).add(vulkan.WHEEL)
        system.result()
    return folder, vulkan.environment(root / "vulkan", env)


def _environment(root: Path, needs: Needs, tree: Tree, env: dict[str, str], say: Say) -> Path:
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
