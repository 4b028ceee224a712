"""Which of Vast.ai's hosts are fit for a benchmark, and what each really costs."""

import itertools
import operator
from collections import defaultdict
from typing import Any

import msgspec

from gpubench.infra.clouds import boot, gpuhunt, http
from gpubench.infra.clouds.base import CloudError, Need, Offer, Price, Tier
from gpubench.infra.clouds.http import HOURS_A_MONTH, Wire, amount
from gpubench.infra.config.cards import Card

ADDRESS_VARIABLE = "VAST_URL"
MIN_RELIABILITY = 0.97
MIN_DOWNLOAD_MBITS = 200  # an image then arrives in about five minutes
SEARCH_ROWS = 64
OVERVIEW_ROWS = 3000
FLAGS = {"verified": True, "rentable": True, "rented": False, "external": False}
TESTS = {"eq": operator.eq, "gte": operator.ge, "lte": operator.le}


class Search(msgspec.Struct):
    offers: list[Any]


def wire(key: str) -> Wire:
    return Wire("Vast.ai", key, ADDRESS_VARIABLE, "https://console.vast.ai")


def query(need: Need) -> dict[str, Any]:
    filters = _limits(need)
    if need.tier == "secure":
        filters["datacenter"] = {"eq": True}
    if need.countries:
        filters["geolocation"] = {"in": list(need.countries)}
    return _search(filters, SEARCH_ROWS, need.disk_gb)


def prices(cards: list[Card], key: str) -> list[Price]:
    """One search for all cards, since an account has only so many a day. Not by the SDK, which loads slowly."""
    doing, link = "list its prices", wire(key)
    filters = {"gpu_name": {"in": sorted({card.sold_on["vast"].id for card in cards})}, "num_gpus": {"eq": 1}}
    reply = link.request(
        doing, "POST", "/api/v0/bundles/", json=_search(filters, OVERVIEW_ROWS, Need(card=cards[0]).disk_gb)
    )
    if not reply.ok:
        raise CloudError(f"Vast.ai refused to {doing} (HTTP {reply.status_code}).")
    by_name = defaultdict(list)
    for row in link.decode(doing, reply, Search).offers:
        by_name[link.text(http.dig(row, "gpu_name"))].append(row)
    tiers: tuple[Tier, ...] = "community", "secure"
    found = []
    for card, tier in itertools.product(cards, tiers):
        need = Need(card=card, tier=tier)
        if fit := [row["dph_base"] for row in by_name[card.sold_on["vast"].id] if _fits(row, need)]:
            found.append(Price(card.name, tier, min(fit), _count(len(fit))))
    return found


def public_prices(cards: list[Card], catalogue: str) -> list[Price]:
    """gpuhunt publishes no file for Vast.ai, but searches it without a key. Another catalogue replaces that too."""
    return prices(cards, "") if catalogue == gpuhunt.ADDRESS or http.overridden(ADDRESS_VARIABLE) else []


def _search(filters: dict[str, Any], rows: int, disk_gb: int) -> dict[str, Any]:
    return {
        **filters,
        **{name: {"eq": value} for name, value in FLAGS.items()},
        "type": "on-demand",
        "order": [["dph_total", "asc"]],
        "limit": rows,
        "allocated_storage": disk_gb,
    }


def _count(offers: int) -> str:
    return f"{offers} offer{'' if offers == 1 else 's'}"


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
            usd_once=(boot.image_gb(need.image) + boot.LIBRARIES_GB) * row["inet_down_cost"]
            + boot.RESULTS_GB * row["inet_up_cost"],
            usd_per_gb_up=row["inet_up_cost"],
            usd_per_gb_down=row["inet_down_cost"],
            stock=_count(len(fit)),
            machine=wire.machine(
                machine_id=row.get("machine_id"),
                host_id=row.get("host_id"),
                gpu_frac=row.get("gpu_frac"),
                location=row.get("geolocation"),
                driver=row.get("driver_version"),
                limit_watts=row.get("gpu_max_power"),
                memory_mib=row["gpu_ram"],
                down_mbits=row["inet_down"],
                pcie_gbps=row.get("pcie_bw"),
                cpu_cores=row.get("cpu_cores_effective"),
            ),
        )
        for row in fit
    ]
    return sorted(offers, key=lambda offer: offer.usd_per_hour * need.hours + offer.usd_once)


def _limits(need: Need) -> dict[str, dict[str, Any]]:
    """The filters that a row can be checked against by the same name."""
    card = need.card
    limits: dict[str, dict[str, Any]] = {
        "gpu_name": {"eq": card.sold_on["vast"].id},
        "num_gpus": {"eq": need.gpu_count},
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
            and (not need.countries or str(row["geolocation"]).rpartition(",")[2].strip() in need.countries)
            and type(row["id"]) is int
            and amount(row["dph_base"]) is not None
            and all(row[cost] == 0 or amount(row[cost]) for cost in ("storage_cost", "inet_down_cost", "inet_up_cost"))
        )
    except (KeyError, TypeError):
        return False
