"""Which of Vast.ai's hosts are fit for a benchmark, and what each really costs."""

import operator
from typing import Any

from gpubench.infra.clouds import boot
from gpubench.infra.clouds.base import Need, Offer
from gpubench.infra.clouds.http import HOURS_A_MONTH, Wire, amount

MIN_RELIABILITY = 0.97
MIN_DOWNLOAD_MBITS = 200  # the stock image then arrives in under five minutes
IMAGE_GB = 6.0
SEARCH_ROWS = 64
TESTS = {"eq": operator.eq, "gte": operator.ge, "lte": operator.le}


def query(need: Need) -> dict[str, Any]:
    flags = {"verified": True, "rentable": True, "rented": False, "external": False}
    if need.tier == "secure":
        flags["datacenter"] = True
    return {
        **_limits(need),
        **{name: {"eq": value} for name, value in flags.items()},
        "type": "on-demand",
        "order": [["dph_total", "asc"]],
        "limit": SEARCH_ROWS,
        "allocated_storage": need.disk_gb,
    }


def ranked(rows: list[Any], need: Need, wire: Wire) -> list[Offer]:
    """The rows that really meet the query and state their prices, cheapest first with disk and bandwidth."""
    fit = [row for row in rows if isinstance(row, dict) and _fits(row, need)]
    offers = [
        Offer(
            cloud="vast",
            tier=need.tier,
            id=str(row["id"]),
            usd_per_hour=max(
                row["dph_base"] + need.disk_gb * row["storage_cost"] / HOURS_A_MONTH, amount(row.get("dph_total")) or 0
            ),
            usd_once=(IMAGE_GB + boot.LIBRARIES_GB) * row["inet_down_cost"] + boot.RESULTS_GB * row["inet_up_cost"],
            usd_per_gb_up=row["inet_up_cost"],
            usd_per_gb_down=row["inet_down_cost"],
            stock=f"{len(fit)} offer{'' if len(fit) == 1 else 's'}",
            machine=wire.machine(
                machine_id=row.get("machine_id"),
                host_id=row.get("host_id"),
                gpu_frac=row.get("gpu_frac"),
                location=row.get("geolocation"),
                driver=row.get("driver_version"),
                limit_watts=row.get("gpu_max_power"),
            ),
        )
        for row in fit
    ]
    return sorted(offers, key=lambda offer: offer.usd_per_hour * need.hours + offer.usd_once)


def _limits(need: Need) -> dict[str, dict[str, Any]]:
    """The filters that a row can be checked against by the same name."""
    card = need.card
    limits: dict[str, dict[str, Any]] = {
        "gpu_name": {"eq": card.listings["vast"].id},
        "num_gpus": {"eq": 1},
        # One name can cover several models: the A100 with 40 or 80 GB, or a 4090 rebuilt with 48.
        "gpu_ram": {"gte": int(card.memory_gb * 900), "lte": int(card.memory_gb * 1150)},
        "reliability": {"gte": MIN_RELIABILITY},
        "direct_port_count": {"gte": 1},
        "disk_space": {"gte": need.disk_gb},
        "inet_down": {"gte": MIN_DOWNLOAD_MBITS},
        "duration": {"gte": int(need.hours * 3600)},
    }
    if floor := boot.min_cuda(need):
        limits["cuda_max_good"] = {"gte": float(floor)}
        limits["compute_cap"] = {"gte": 600}  # without this, the filter above has hidden valid offers
    if card.sheet.watts:
        limits["gpu_max_power"] = {"gte": card.sheet.watts}
    if need.whole_machine:
        limits["gpu_frac"] = {"gte": 1}
    return limits


def _fits(row: dict[str, Any], need: Need) -> bool:
    try:
        return (
            all(TESTS[test](row[name], limit) for name, tests in _limits(need).items() for test, limit in tests.items())
            and row["verification"] == "verified"
            and (need.tier != "secure" or row["hosting_type"] > 0)
            and type(row["id"]) is int
            and amount(row["dph_base"]) is not None
            and all(row[cost] == 0 or amount(row[cost]) for cost in ("storage_cost", "inet_down_cost", "inet_up_cost"))
        )
    except (KeyError, TypeError):
        return False
