"""One version of a workload, ready for a pod: its files, the harness's flags, and what must be installed."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpubench.bench.bundle import dependencies
from gpubench.bench.bundle.archive import Archive
from gpubench.bench.bundle.contents import Reader
from gpubench.bench.bundle.credentials import Found
from gpubench.bench.bundle.layout import Layout
from gpubench.bench.bundle.sources import File, Selection
from gpubench.bench.pod.needs import Needs
from gpubench.bench.pod.store import Entry
from gpubench.errors import GpubenchError
from gpubench.harness.spec.manifest import Manifest


@dataclass(frozen=True)
class Bundle:
    archive: Archive
    commit: str | None
    dirty: bool | None
    baseline: bool  # from the commit that --against names
    argv: list[str]  # the harness's flags, with paths as they are inside the bundle
    manifests: list[Manifest]
    needs: Needs
    tree: str  # the name of its working tree on a pod
    folder: str  # where its commands start, in that tree
    root: Path | None  # that the user's files lie under
    files: list[File]  # the user's
    left_out: dict[str, str]  # each path with why: "it ..."

    @property
    def sha256(self) -> str:
        return self.archive.sha256

    @property
    def file_count(self) -> int:
        return len(self.archive.entries)

    @property
    def key(self) -> str:
        """Equal for two collects that ask for the same run."""
        return hashlib.sha256(os.fsencode("\0".join([self.sha256, *self.argv]))).hexdigest()


def build(layout: Layout, reader: Reader, results: Path, output: Path | None) -> Bundle:
    """Our own `results` and `output` are no sources, wherever they lie."""
    with ThreadPoolExecutor(1) as pool:
        version = pool.submit(layout.version)
        selection = layout.select(results, output)
        entries = _entries(selection, reader)
        commit, dirty = (None, None) if layout.ignored else version.result()
    for path in layout.named():
        _check_it_goes(path, layout.name(path), selection)
    files = [file for name, file in selection.files.items() if name.startswith("user/")]
    if commit and not layout.export:  # git's own answer leaves out what it ignores, and we may not have
        dirty = dirty or any(file.untracked for file in files)
    placed = layout.placed()
    folder = next((each.folder for each in placed if each.folder.startswith("user/")), "gpubench")
    left_out = dict(selection.left_out[name] for name in sorted(selection.left_out))
    if not selection.has(folder):
        entries[folder] = "folder", []
        if any(layout.home.folder.iterdir()):
            left_out[str(layout.home.folder)] = "is ignored by git, though the command starts there"
    needs = dependencies.needs(placed, selection, entries, layout.tree)
    backend = layout.request.backend
    needs.vulkan = backend == "vulkan" if backend else layout.plan.on_every_device
    return Bundle(
        archive=Archive(entries, reader.pieces),
        commit=commit,
        dirty=dirty,
        baseline=layout.export is not None,
        argv=layout.on_pod().argv(),
        manifests=[each.manifest for each in placed],
        needs=needs,
        tree=layout.tree,
        folder=folder,
        root=Path(os.path.commonpath(layout.roots)) if layout.roots else layout.suite,
        files=files,
        left_out=left_out,
    )


def _entries(selection: Selection, reader: Reader) -> dict[str, Entry]:
    """Takes the files that hold credentials out of the selection."""
    entries: dict[str, Entry] = {name: ("link", [target]) for name, target in selection.links.items()}
    for name, pieces in reader.take(selection.files).items():
        file = selection.files[name]
        if not isinstance(pieces, Found):
            entries[name] = "program" if file.status.st_mode & 0o100 else "file", pieces
        elif file.included:
            raise GpubenchError(f"--include cannot send {file.path}: it {pieces.why}, and a pod is a stranger's.")
        else:
            del selection.files[name]
            selection.left_out[name] = file.path, pieces.why
    reader.remember()
    return entries


def _check_it_goes(path: Path, name: str, selection: Selection) -> None:
    if name in selection.left_out:
        raise GpubenchError(
            f"{path} {selection.left_out[name][1]}, and a pod is a stranger's machine. Take it out; --secret passes "
            "a token by its variable."
        )
    if not selection.has(name):
        raise GpubenchError(f"{path} would not reach the pod: a .gitignore beside it ignores it.")
