"""From the workload flags to a checked bundle. Whatever can be refused without a pod is refused here."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpubench.bench.bundle import archive as bundle
from gpubench.bench.bundle.archive import Bundle
from gpubench.bench.bundle.sources import holds_secret
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Plan, Request
from gpubench.infra import clouds
from gpubench.infra.clouds import keys
from gpubench.infra.rental import store

SHORTEST_KEY = 12  # anything shorter is a placeholder, and would match innocent files
MAX_FLAG_CHARS = 16_000


@dataclass(frozen=True)
class Workload:
    request: Request
    plan: Plan
    bundle: Bundle

    def minutes(self, has_card: bool) -> float:
        return self.plan.minutes(self.request.profile_for("gpu" if has_card else "cpu"))

    @property
    def image(self) -> str | None:
        images = sorted({manifest.image for manifest in self.bundle.manifests if manifest.image})
        if len(images) > 1:
            raise GpubenchError(f"One pod has one image, and the packs ask for {' and '.join(images)}. Run them apart.")
        return images[0] if images else None

    @property
    def proven(self) -> bool:
        """Whether these very sources have built on a card before."""
        return all(pack.built_in for pack in self.plan.packs.values()) or self._proof.exists()

    def mark_proven(self) -> None:
        with suppress(OSError):
            self._proof.parent.mkdir(parents=True, exist_ok=True)
            self._proof.touch()

    def notices(self) -> list[str]:
        return [f"Left out of the bundle, as it looks like a secret: {path}" for path in self.bundle.secrets]

    @property
    def _proof(self) -> Path:
        return store.home() / "built" / self.bundle.sha256


@contextmanager
def prepared(
    request: Request, project: Path, ref: str | None = None, keep_as: Path | None = None
) -> Iterator[Workload]:
    """From the working tree, or from the commit `ref`."""
    if sum(map(len, request.argv())) > MAX_FLAG_CHARS:
        raise GpubenchError(
            f"The flags are longer than the limit of {MAX_FLAG_CHARS:,} characters. Put data in the pack."
        )
    secrets = account_keys()
    # The pod may have been rented from another shell, with a key that only its lease knows of.
    key_ids = {each.key_id for lease in store.everything() for each in lease.attempts if not each.free}
    key_ids -= set(map(keys.fingerprint, secrets))
    if any(holds_secret(os.fsencode(flag), list(map(os.fsencode, secrets)), key_ids) for flag in request.argv()):
        raise GpubenchError("A flag holds an account's key, and a pod is a stranger's machine. Take the key out.")
    plan = request.plan()
    plan.validate()
    with tempfile.TemporaryDirectory(prefix="gpubench-") as scratch:
        path = keep_as or Path(scratch, "bundle.tar.gz")
        yield Workload(request, plan, bundle.build(request, plan, path, project / "results", secrets, ref, key_ids))


def account_keys() -> list[str]:
    found = [os.environ.get("GPUBENCH_UPLOAD_KEY", "").strip(), *clouds.account_keys()]
    return [key for key in found if len(key) >= SHORTEST_KEY]
