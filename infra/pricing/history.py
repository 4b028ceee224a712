"""What this machine's rentals have taught it: which hosts are bad, and how long a boot takes.

It is advice, so a history that cannot be read or written is an empty one.
"""

import contextlib
import os
import statistics
from pathlib import Path

import msgspec

from gpubench.infra import clock, clouds
from gpubench.infra.clouds import boot, keys
from gpubench.infra.clouds.base import Machine, Offer

AVOID_S = 7 * 24 * 3600.0
RECENT_BOOTS = 9
READ_BYTES = 1 << 20  # some 5,000 rentals
ANY_IMAGE = "*"


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    time: float
    host: str
    tier: str
    image: str | None
    boot_factor: float | None = None  # its boot over the usual one for its link and image
    fault: str | None = None


def host(cloud: str, tier: str, machine: Machine) -> str:
    """Where a cloud does not tell its hosts apart, a whole tier goes by one name."""
    return f"{cloud} {machine.get('machine_id', tier)}"


def folder(cloud: str) -> Path:
    """One for each server, so that a rehearsal on the stand-ins teaches nothing about the real cloud."""
    address = clouds.address(cloud)
    return Path.home() / ".gpubench" / "clouds" / (f"{cloud}-{keys.fingerprint(address)}" if address else cloud)


def note_boot(cloud: str, tier: str, machine: Machine, image: str | None, seconds: float) -> None:
    factor = seconds / boot.seconds(image, machine.get("down_mbits"))
    _append(cloud, Entry(clock.now(), host(cloud, tier, machine), tier, image, boot_factor=round(factor, 4)))


def note_fault(cloud: str, tier: str, machine: Machine, fault: str, image: str | None = ANY_IMAGE) -> None:
    """Name the `image` where that may be to blame: the host is then avoided only for it."""
    if "machine_id" in machine:
        _append(cloud, Entry(clock.now(), host(cloud, tier, machine), tier, image, fault=fault[:200]))


class History:
    """One cloud's, as it bears on renting one image."""

    def __init__(self, cloud: str, image: str | None) -> None:
        entries = [each for each in _read(cloud) if each.image in (image, ANY_IMAGE)]
        self.image = image
        self.faults = {each.host: each.fault for each in entries if each.fault and clock.now() - each.time < AVOID_S}
        self.boots = [each for each in entries if each.boot_factor and 0 < each.boot_factor < 1000]

    def boot_s(self, offer: Offer) -> float:
        """By the host's own past boots, since it has the image by now; else by its tier's."""
        name = host(offer.cloud, offer.tier, offer.machine)
        like = [each for each in self.boots if each.host == name] or [b for b in self.boots if b.tier == offer.tier]
        factors = [each.boot_factor or 1.0 for each in like[-RECENT_BOOTS:]]
        # The usual boot counts as one more, so that a single odd boot does not set the quote.
        return boot.seconds(self.image, offer.machine.get("down_mbits")) * statistics.median([1.0, *factors])


def _append(cloud: str, entry: Entry) -> None:
    """One short write to a file opened for appending needs no lock."""
    if cloud in clouds.PAID_CLOUDS:
        with contextlib.suppress(OSError):
            folder(cloud).mkdir(parents=True, exist_ok=True)
            with open(folder(cloud) / "hosts.jsonl", "ab") as file:
                file.write(msgspec.json.encode(entry) + b"\n")


def _read(cloud: str) -> list[Entry]:
    entries = []
    if cloud in clouds.PAID_CLOUDS:
        with contextlib.suppress(OSError), open(folder(cloud) / "hosts.jsonl", "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - READ_BYTES, 0))
            for line in file:
                with contextlib.suppress(ValueError):
                    entries.append(msgspec.json.decode(line, type=Entry))
    return entries
