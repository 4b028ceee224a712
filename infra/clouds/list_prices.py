"""The dated list prices, for when neither a cloud nor a public catalogue gives any."""

from gpubench.infra.clouds.base import Need, Offer

DISK_USD_PER_GB_HOUR = 0.10 / 720  # RunPod's container disk; Vast.ai's hosts each set their own


def list_offer(cloud: str, need: Need) -> Offer | None:
    sold = need.card.on(cloud)
    price = getattr(sold, need.tier, None)
    if not sold or not price:
        return None
    rate = price * need.gpu_count + need.disk_gb * DISK_USD_PER_GB_HOUR
    return Offer(cloud=cloud, tier=need.tier, id=sold.id, usd_per_hour=rate, listed_on=str(sold.date))
