"""RunPod's prices and stock: from its catalogue, or without a key from gpuhunt's copy."""

import contextlib
from collections import defaultdict
from typing import Any

import msgspec

from gpubench.infra.clouds import boot, gpuhunt
from gpubench.infra.clouds.base import Need, Offer, Price, Tier
from gpubench.infra.clouds.http import Wire, amount, dig
from gpubench.infra.clouds.list_prices import DISK_USD_PER_GB_HOUR
from gpubench.infra.config.cards import Card

TIERS: tuple[Tier, ...] = ("community", "secure")


class GpuType(msgspec.Struct, rename="camel"):
    community: bool
    secure: bool
    price: dict[str, Any]
    id: str = ""
    availability: str = "unknown"
    memory: Any = None
    max_count: Any = None
    data_centers: list[Any] | None = None

    def usd_per_gpu_hour(self, tier: Tier) -> float | None:
        """A tier that does not have the card can still show a plausible price."""
        return amount(self.price.get(tier)) if getattr(self, tier) else None


class Catalog(msgspec.Struct):
    gpus: list[GpuType]


def stock_query(tier: Tier, count: int = 1) -> dict[str, Any]:
    return {"include": "AVAILABILITY", "product": "POD", "cloud": tier.upper(), "count": count}


def cuda_floor(need: Need) -> dict[str, Any]:
    return {"minCudaVersion": floor} if (floor := boot.min_cuda(need)) else {}


def query(need: Need) -> dict[str, Any]:
    region = {"countryCodes": ",".join(need.countries)} if need.countries else {}
    return stock_query(need.tier, need.gpu_count) | cuda_floor(need) | region


def offers(gpu: GpuType, gpu_id: str, need: Need, wire: Wire) -> list[Offer]:
    price, most = gpu.usd_per_gpu_hour(need.tier), amount(dig(gpu.max_count, need.tier))
    if not price or (most and need.gpu_count > most):
        return []
    stocked = [wire.text(dig(each, "id"), 40) for each in gpu.data_centers or [] if dig(each, "availability") != "NONE"]
    locations = tuple(filter(None, stocked)) if need.countries else ()
    available = gpu.availability != "NONE" and bool(locations or not need.countries)
    offer = Offer(
        cloud="runpod",
        tier=need.tier,
        id=gpu_id,
        usd_per_hour=price * need.gpu_count + need.disk_gb * DISK_USD_PER_GB_HOUR,
        stock=wire.text(gpu.availability, 20).lower() if available else "none",
        available=available,
        locations=locations,
    )
    return [offer]


def prices(catalog: Catalog, cards: list[Card], tier: Tier, wire: Wire) -> list[Price]:
    by_id = {gpu.id: gpu for gpu in catalog.gpus}
    return [
        Price(card.name, tier, price, wire.text(gpu.availability, 20).lower())
        for card in cards
        if (gpu := by_id.get(card.sold_on["runpod"].id)) and (price := gpu.usd_per_gpu_hour(tier))
    ]


def public_prices(cards: list[Card], catalogue: str) -> list[Price]:
    """A row is a place with stock: a data centre (EU-RO-1) for Secure, and a country (CA) for Community."""
    found = defaultdict(list)
    for row in gpuhunt.rows(catalogue, "runpod"):
        with contextlib.suppress(KeyError, ValueError):
            plain_pod = row["gpu_count"] == "1" and row["spot"].lower() == "false" and not row.get("flags")
            if plain_pod and (price := amount(float(row["price"]))):
                found[row["instance_name"], "secure" if "-" in row["location"] else "community"].append(price)
    return [
        Price(card.name, tier, min(each), f"{len(each)} place{'' if len(each) == 1 else 's'}")
        for card in cards
        for tier in TIERS
        if (each := found[card.sold_on["runpod"].id, tier])
    ]
