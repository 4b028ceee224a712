"""Every card's price on a cloud at once: with a key from the cloud, and without one from a public catalogue."""

import contextlib
import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Literal

import msgspec

from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.infra import clock, clouds
from gpubench.infra.clouds import gpuhunt, http, keys
from gpubench.infra.clouds.base import Need, NoKey, Offer, Price
from gpubench.infra.clouds.list_prices import DISK_USD_PER_GB_HOUR, list_offer
from gpubench.infra.config import cards
from gpubench.infra.config.cards import Card
from gpubench.infra.pricing import history

WAIT_S = 2.0
FRESH_S = 600.0
RETRY_S = 60.0  # after a failure

_one_at_a_time = threading.Lock()


class Overview(msgspec.Struct, frozen=True):
    time: float
    source: Literal["account", "public"] | None = None  # None: there are only the list prices
    prices: list[Price] = []
    problem: str | None = None
    asked: str = ""  # a fingerprint of the key, the catalogue and the cards

    def price(self, card: str, tier: str) -> Price | None:
        return next((each for each in self.prices if (each.card, each.tier) == (card, tier)), None)


def overviews(project: Path | None) -> dict[str, Overview]:
    """By cloud, within WAIT_S however the servers behave."""
    known = cards.load_cards(project).values()
    with _one_at_a_time:
        asking = {name: _Ask(name, [card for card in known if card.on(name)]) for name in clouds.PAID_CLOUDS}
        wait([each.answer for each in asking.values()], timeout=WAIT_S)
        return {name: each.result() for name, each in asking.items()}


def offer_without_key(project: Path, cloud: str, need: Need) -> Offer | None:
    overview = overviews(project)[cloud]
    if not (price := overview.price(need.card.name, need.tier)):
        return list_offer(cloud, need)
    rate = price.usd_per_hour * need.gpu_count + need.disk_gb * DISK_USD_PER_GB_HOUR
    day = time.strftime("%Y-%m-%d", time.gmtime(overview.time))
    return Offer(cloud=cloud, tier=need.tier, id="", usd_per_hour=rate, stock=price.stock, listed_on=day)


def catalogue() -> str:
    """Not the public one while a cloud's address is overridden: a rehearsal reaches nothing but its stand-ins."""
    elsewhere = any(map(clouds.address, clouds.PAID_CLOUDS))
    return http.overridden(gpuhunt.ADDRESS_VARIABLE) or ("" if elsewhere else gpuhunt.ADDRESS)


class _Ask:
    def __init__(self, cloud: str, sold: list[Card]) -> None:
        self.vendor, self.sold, self.catalogue = clouds.vendor(cloud), sold, catalogue()
        self.path = history.folder(cloud) / "prices.json"
        listed = [(card.name, card.sold_on[cloud].id, card.memory_gb) for card in sold]
        self.asked = keys.fingerprint(repr((self.vendor.keys.everywhere(), self.catalogue, listed)))
        self.answer: Future[Overview] = Future()
        self.cached = self._cached()
        if self.cached:
            self.answer.set_result(self.cached)
        else:
            # A daemon, so that the program does not wait for a silent server before it exits.
            threading.Thread(target=lambda: self.answer.set_result(self._fetch()), daemon=True).start()

    def result(self) -> Overview:
        late = Overview(clock.now(), problem=f"No prices came within {WAIT_S:g} s.")
        overview = self.answer.result() if self.answer.done() else late
        if not self.cached and (overview.source or overview.problem):
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self.path, msgspec.json.encode(msgspec.structs.replace(overview, asked=self.asked)))
        return overview

    def _cached(self) -> Overview | None:
        with contextlib.suppress(OSError, ValueError):
            old = msgspec.json.decode(self.path.read_bytes(), type=Overview)
            if old.asked == self.asked and 0 <= clock.now() - old.time < (RETRY_S if old.problem else FRESH_S):
                return old
        return None

    def _fetch(self) -> Overview:
        vendor = self.vendor
        try:
            with contextlib.suppress(NoKey):
                if vendor.prices and self.sold:
                    return Overview(clock.now(), "account", vendor.prices(self.sold))
            if vendor.public_prices and self.sold and self.catalogue:
                found = vendor.public_prices(self.sold, self.catalogue)
                return Overview(clock.now(), "public" if found else None, found)
        except GpubenchError as error:
            return Overview(clock.now(), problem=str(error))
        return Overview(clock.now())
