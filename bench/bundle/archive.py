"""The tarball that a pod runs from. The same sources give the same bytes."""

import gzip
import hashlib
import io
import os
import tarfile
import tempfile
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from gpubench import errors
from gpubench.bench.bundle import git
from gpubench.bench.bundle.sources import Selection, holds_secret
from gpubench.errors import GpubenchError
from gpubench.harness.spec.manifest import Manifest, read_manifest
from gpubench.harness.spec.request import PACKS, Plan, Request

PACKAGE = Path(errors.__file__).resolve().parent
HARNESS = (PACKAGE / "harness").resolve()
BENCH = Path(__file__).resolve().parents[1]

MEASURING = {
    "gpubench/harness": HARNESS,
    "gpubench/packs": PACKS,
    "harness/__init__.py": HARNESS / "__init__.py",
    "harness/__main__.py": HARNESS / "__main__.py",
}
# These speak to this desk, so they are never taken from another commit.
PLUMBING = {
    "gpubench/__init__.py": PACKAGE / "__init__.py",
    "gpubench/bench/__init__.py": BENCH / "__init__.py",
    "gpubench/bench/pod": BENCH / "pod",
    "gpubench/constraints.txt": BENCH.parent / "constraints.txt",
    **{f"gpubench/{name}.py": PACKAGE / f"{name}.py" for name in ("errors", "files", "masking", "processes", "text")},
}

SOURCE_TIME = 1_600_000_000
COMPILED = (b"\x7fELF", b"!<arch>", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


@dataclass(frozen=True)
class Bundle:
    path: Path
    sha256: str
    commit: str | None
    dirty: bool | None
    argv: list[str]  # the harness's flags, with paths as they are inside the bundle
    manifests: list[Manifest]
    file_count: int
    secrets: list[Path]  # left out
    baseline: bool  # from the commit that --against names

    @property
    def key(self) -> str:
        """Equal for two collects that ask for the same run."""
        return hashlib.sha256("\0".join([self.sha256, *self.argv]).encode(errors="surrogateescape")).hexdigest()

    def packages(self, kind: str) -> list[str]:
        """`kind` is a manifest's `pip`, `pip_cuda`, `pip_rocm` or `apt`."""
        return sorted({name for manifest in self.manifests for name in getattr(manifest, kind)})


def build(
    request: Request,
    plan: Plan,
    path: Path,
    results: Path,
    keys: list[str],
    ref: str | None = None,
    key_ids: Set[str] = frozenset(),
) -> Bundle:
    """Writes the bundle to `path`, from the working tree or from the commit `ref`. No file that holds a key goes."""
    own, request = _users_sources(request, plan)
    packs = [pack.folder for pack in plan.packs.values()]
    workload = next((pack.folder for pack in plan.packs.values() if not pack.built_in), packs[0])
    sources = MEASURING | own
    with tempfile.TemporaryDirectory(prefix="gpubench-") as scratch:
        moved: dict[Path, Path] = {}
        if ref is None:
            commit, dirty = git.version(workload)
        else:
            commit, moved = git.export(ref, workload, [*sources.values(), *packs], Path(scratch).resolve())
            dirty = False
        selection = Selection(results.resolve())
        for name, source in (PLUMBING | sources).items():
            selection.add(moved.get(source, source), name, inherit_ignores=name in own)
        selection.files = {name: file for name, file in selection.files.items() if file != path.resolve()}
        manifests = [read_manifest(moved.get(folder, folder) / "pack.toml") for folder in packs]
        count = _write(selection, path, [key.encode() for key in keys], key_ids)
        for source in own.values():
            _check_it_goes(moved.get(source, source), selection)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return Bundle(path, digest, commit, dirty, request.argv(), manifests, count, selection.secrets, ref is not None)


def _users_sources(request: Request, plan: Plan) -> tuple[dict[str, Path], Request]:
    """A user's packs and suite go under user/, lying as they do here, so that a suite's relative paths hold."""
    paths = [pack.folder for pack in plan.packs.values() if not pack.built_in]
    suite = plan.suite_file
    if suite and not suite.is_relative_to(PACKS):
        paths.append(suite)
        for name, pack in plan.packs.items():
            if not pack.built_in and (Path(name).expanduser().is_absolute() or _through_link(suite.parent / name)):
                relative = os.path.relpath(pack.folder, suite.parent)
                raise GpubenchError(f"{suite}: a pod cannot follow the path {name!r}. Write it as {relative!r}.")
    base = Path(os.path.commonpath([path.parent for path in paths] or [Path("/")]))
    names = {path: Path("user", path.relative_to(base)).as_posix() for path in paths}
    if suite:
        request = structs.replace(request, suite=names.get(suite, suite.stem))
    else:
        (pack,) = plan.packs.values()
        request = structs.replace(request, pack=names.get(pack.folder, pack.folder.name))
    return {name: path for path, name in names.items()}, request


def _check_it_goes(source: Path, selection: Selection) -> None:
    needed = source / "pack.toml" if source.is_dir() else source
    if needed in selection.secrets:
        raise GpubenchError(f"{needed} holds a key, and a pod is a stranger's machine. Take the key out.")
    if needed not in selection.files.values():
        raise GpubenchError(f"{needed} would not reach the pod: {source / '.gitignore'} ignores it.")


def _through_link(path: Path) -> bool:
    return path.resolve() != Path(os.path.normpath(path))


def _write(selection: Selection, path: Path, keys: list[bytes], key_ids: Set[str]) -> int:
    count = 0
    with (
        path.open("wb") as file,
        gzip.GzipFile(filename="", mode="wb", fileobj=file, compresslevel=3, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as tar,
    ):
        for name, source in sorted(selection.files.items()):
            content = source.read_bytes()
            if holds_secret(content, keys, key_ids):
                selection.secrets.append(source)
                continue
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.mode = 0o755 if source.stat().st_mode & 0o100 else 0o644
            # With equal times, `make` would take a stale binary for a fresh one, and we would measure it.
            member.mtime = SOURCE_TIME - 3600 if content.startswith(COMPILED) else SOURCE_TIME
            tar.addfile(member, io.BytesIO(content))
            count += 1
    return count
