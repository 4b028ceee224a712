"""What a job needs installed: each set of dependencies gets its own environment, once a pod."""

import os
import shutil
from pathlib import Path

from gpubench.bench.pod.needs import Needs
from gpubench.files import write_whole
from gpubench.text import Say


def prepare(root: Path, needs: Needs, tree: Path, env: dict[str, str], say: Say) -> Path:
    """Returns the environment's folder."""
    folder = root / "envs" / needs.key
    ready = folder / "ready"  # holds the version of the sources that its projects were built from
    fresh = not ready.exists()
    stale = fresh or ready.read_text(encoding="utf-8") != needs.sources
    if not (stale or needs.apt):
        return folder

    from gpubench.bench.pod import apt, installer  # they take as long to import as a repeated job takes to start

    apt.install(needs.apt, say)
    if stale:
        setup = installer.Installer(root, needs, tree, env, say)
        if fresh:
            shutil.rmtree(folder, ignore_errors=True)
            setup.create()
        else:
            os.truncate(ready, 0)
            setup.install()
        write_whole(ready, needs.sources)
    return folder
