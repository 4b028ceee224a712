"""From the workload flags to a checked bundle. Whatever can be refused without a pod is refused here."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpubench.bench.bundle import flags
from gpubench.bench.bundle.bundle import Bundle, build
from gpubench.bench.bundle.contents import Reader
from gpubench.bench.bundle.credentials import AccountKeys
from gpubench.bench.bundle.layout import Layout
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Plan, Request
from gpubench.infra.config import projects
from gpubench.infra.rental import store

MAX_NAMED = 40  # of the files left out


@dataclass(frozen=True)
class Workload:
    request: Request  # without any credential that its flags held
    plan: Plan
    bundle: Bundle
    secrets: dict[str, str] = field(repr=False)

    def minutes(self, has_card: bool) -> float:
        return self.plan.minutes(self.request.profile_for("gpu" if has_card else "cpu"))

    @property
    def image(self) -> str | None:
        images = sorted({manifest.image for manifest in self.bundle.manifests if manifest.image})
        if len(images) > 1:
            raise GpubenchError(f"One pod has one image, and the packs ask for {' and '.join(images)}. Run them apart.")
        return images[0] if images else None

    @property
    def needs_torch(self) -> bool:
        return self.bundle.needs.torch

    @property
    def root(self) -> Path | None:
        """What is uploaded of the user's. The figures below count only that."""
        return self.bundle.root

    @property
    def size_bytes(self) -> int:
        return sum(file.status.st_size for file in self.bundle.files)

    @property
    def file_count(self) -> int:
        return len(self.bundle.files)

    @property
    def untracked(self) -> int:
        return sum(file.untracked for file in self.bundle.files)

    @property
    def proven(self) -> bool:
        """Whether these very sources have built on a card before."""
        return all(pack.built_in for pack in self.plan.packs.values()) or self._proof.exists()

    def mark_proven(self) -> None:
        with suppress(OSError):
            self._proof.parent.mkdir(parents=True, exist_ok=True)
            self._proof.touch()

    def notices(self) -> list[str]:
        lines = [f"Left out: {path} {why}." for path, why in self.bundle.left_out.items()]
        if len(lines) > MAX_NAMED:
            lines[MAX_NAMED:] = [f"Left out: {len(lines) - MAX_NAMED:,} more."]
        return lines and [*lines, "--include PATH sends one, unless it holds an account's key."]

    @property
    def _proof(self) -> Path:
        return store.home() / "built" / self.bundle.sha256


@contextmanager
def prepared(
    request: Request, project: Path, ref: str | None = None, snapshot: bool = True, keep_as: Path | None = None
) -> Iterator[Workload]:
    """From the working tree, or from the commit `ref`. `keep_as` names a tarball to write.

    Without a `snapshot` it is quicker, but the files are read again for the upload, which must then follow at once.
    """
    keys = AccountKeys.here()
    request, given = flags.without_credentials(request, keys)
    plan = request.plan()
    secrets = flags.secret_values(plan.secrets, given, keys)
    flags.refuse_credentials(request, secrets)
    plan.validate()
    with tempfile.TemporaryDirectory(prefix="gpubench-") as scratch:
        layout = Layout(request, plan, ref, Path(scratch).resolve())
        with open(Path(scratch, "snapshot"), "wb") as copy:
            index = None if ref else store.home() / "seen" / layout.tree
            reader = Reader(keys, secrets, index, copy if snapshot else None)
            bundle = build(layout, reader, projects.results(project).resolve(), keep_as and keep_as.resolve())
        if keep_as:
            bundle.archive.write_tarball(keep_as)
        yield Workload(request, plan, bundle, secrets)
