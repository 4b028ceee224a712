"""Leases that earlier releases stored."""

from typing import Any

from gpubench.infra.config.settings import Settings


def from_format_1(lease: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept flags where there is now a phase. Its `attendant` was a process id, and has no successor."""
    settings, usual = lease.get("settings", {}), Settings()
    boot_s = 60 * settings.get("bootMinutes", usual.boot_minutes)
    settle_s = settings.get("settleSeconds", usual.settle_seconds)
    attempts = [_attempt(each, str(index), boot_s, settle_s) for index, each in enumerate(lease.get("attempts", []))]
    return lease | {"format": 2, "attempts": attempts}


def _attempt(old: dict[str, Any], key: str, boot_s: float, settle_s: float) -> dict[str, Any]:
    ready, why, ended, drained = old.get("ready"), old.get("doomed"), old.get("ended"), bool(old.get("emptied"))
    new = old | {
        "key": key,
        "settle_s": settle_s,
        "boot_by": None if old.get("foreign") else old["created"] + boot_s,
        "holds_results": bool(ready and old.get("used") and not drained),
        "drained": drained,
        "since": old["created"],
        "detail": why or "",
    }
    if ended is not None:
        return new | {"phase": "gone", "since": ended, "reason": "destroyed" if why else "vanished"}
    if not why:
        return new | {"phase": "ready" if ready else "booting" if old.get("pod_id") else "requested"}
    # Deciding to end a pod moved its deadline in. `published` kept the one that the budget pays for.
    phase = "draining" if ready and not drained else "terminating"
    return new | {"phase": phase, "reason": "destroyed", "deadline": old.get("published") or old["deadline"]}
