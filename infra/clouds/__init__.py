"""One module per cloud, behind the protocol in `base`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpubench.infra.clouds.base import Cloud
    from gpubench.infra.rental.store import Lease


def open_paid(name: str) -> Cloud:
    """Reads the key, and raises `NoKey` without one. Nothing is sent yet."""
    if name == "runpod":
        from gpubench.infra.clouds.runpod import RunPod

        return RunPod()
    from gpubench.infra.clouds.vast import Vast

    return Vast()


def open_for(lease: Lease, name: str) -> Cloud:
    """The free clouds have no account: all that they know is in the lease."""
    if name == "local":
        from gpubench.infra.clouds.local import Local

        return Local(lease)
    if name == "ssh":
        from gpubench.infra.clouds.ssh import Box

        return Box(lease)
    return open_paid(name)
