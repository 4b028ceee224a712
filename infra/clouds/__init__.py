"""The registry. A paid cloud is a module here that has a `VENDOR` (see `base`), and its name in `PAID_CLOUDS`."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpubench.infra.clouds.base import Cloud, Vendor
    from gpubench.infra.rental.store import Lease

PAID_CLOUDS = ("runpod", "vast")
FREE_CLOUDS = ("local", "ssh")


def vendor(name: str) -> Vendor:
    if name not in PAID_CLOUDS:
        from gpubench.errors import unknown

        raise unknown("cloud", name, PAID_CLOUDS)
    found: Vendor = importlib.import_module(f"{__name__}.{name}").VENDOR
    return found


def open_paid(name: str) -> Cloud:
    """Reads the key, and raises `NoKey` without one. Nothing is sent yet."""
    return vendor(name).open()


def open_for(lease: Lease, name: str) -> Cloud:
    """The free clouds have no account: all that they know is in the lease."""
    if name == "local":
        from gpubench.infra.clouds.local import Local

        return Local(lease)
    if name == "ssh":
        from gpubench.infra.clouds.ssh import Box

        return Box(lease)
    return open_paid(name)


def address(name: str) -> str:
    """The other server that the user has named for this cloud, if any."""
    return os.environ.get(vendor(name).address_variable, "").strip().rstrip("/")


def is_rehearsed(name: str) -> bool:
    """Whether a stand-in plays the cloud. Plain HTTP is allowed only to this machine."""
    return name in PAID_CLOUDS and address(name).startswith("http://")


def key_variables() -> list[str]:
    """Every environment variable that may hold an account's key."""
    return [vendor(name).keys.variable for name in PAID_CLOUDS]


def pod_key_variables() -> list[str]:
    """The variables in which a cloud gives a pod its own key."""
    return [vendor(name).pod_key_variable for name in PAID_CLOUDS]


def account_keys() -> list[str]:
    """Every key in every place where a vendor keeps one, whether or not it is the one in use. Never raises."""
    return list(dict.fromkeys(key for name in PAID_CLOUDS for key in vendor(name).keys.everywhere()))
