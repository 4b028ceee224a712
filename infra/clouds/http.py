"""What the clouds' replies go through: a time limit, the cloud's clock, and no trust in their shape or text."""

from __future__ import annotations

import email.utils
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from gpubench import __version__
from gpubench.infra.clouds.base import Address, CloudError, Machine, RateLimited, Unanswered
from gpubench.infra.clouds.keys import fingerprint
from gpubench.text import one_line

if TYPE_CHECKING:
    import requests

T = TypeVar("T")

TIMEOUT_S = 20.0
MAX_PAGES = 400  # 10,000 instances on Vast.ai
MAX_LOG_CHARS = 8000
HOURS_A_MONTH = 720
CLOCK_NOISE_S = 3  # a Date header has whole seconds and takes time to arrive


class Wire:
    def __init__(self, title: str, key: str, url_variable: str, default_url: str) -> None:
        self.title, self._key = title, key
        self.url = overridden(url_variable) or default_url
        self.key_id = fingerprint(key)
        self.secrets = {key} if key else set()
        self.skew_s = 0.0

    def send(self, doing: str, request: Callable[[], requests.Response]) -> requests.Response:
        import requests  # only now: many commands want no more of a cloud than its cards or its keys

        try:
            reply = self.bounded(doing, request)
        except (requests.RequestException, ValueError) as error:
            why = "timed out" if isinstance(error, requests.Timeout) else f"failed ({type(error).__name__})"
            raise self.unanswered(doing, f"the connection to {urlsplit(self.url).netloc} {why}") from None
        self._read_clock(reply)
        return reply

    def request(self, doing: str, method: str, path: str, **options: Any) -> requests.Response:
        import requests

        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if self._key:
                request.headers["Authorization"] = f"Bearer {self._key}"
            return request

        return self.send(
            doing,
            lambda: requests.request(
                method,
                self.url + path,
                auth=sign,  # as `auth`, so that no ~/.netrc replaces it
                headers={"User-Agent": f"gpubench/{__version__}"},  # Cloudflare turns away libraries' own
                allow_redirects=False,
                timeout=TIMEOUT_S,
                **options,
            ),
        )

    def bounded(self, doing: str, work: Callable[[], T]) -> T:
        """A socket's timeout covers neither a name lookup nor a reply that trickles."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not wait([result], timeout=TIMEOUT_S * 1.5).done:
            raise self.unanswered(doing, "the reply timed out")
        return result.result()

    def check_answered(self, doing: str, reply: requests.Response, reason: str | None) -> None:
        """Raise unless this failure is the API's own, considered refusal. `reason` is None for a foreign body."""
        if reply.status_code == 429:
            # Vast.ai names its interval in the text rather than in the header.
            hint = re.match(r"\d+", reply.headers.get("Retry-After", "")) or re.search(
                r"(?<=threshold=)\d+(\.\d+)?", reply.text
            )
            wait_s = min(float(hint[0]), 3600) if hint else 5.0
            raise RateLimited(f"{self.title} is limiting our requests, so it did not {doing}.", wait_s)
        if reason is None:
            raise self.unanswered(doing, f"HTTP {reply.status_code} with a page that is not the API's")
        if not 400 <= reply.status_code < 500 or reply.status_code == 408:
            raise self.unanswered(doing, f"HTTP {reply.status_code}, {reason}")

    def decode(self, doing: str, reply: requests.Response, shape: type[T]) -> T:
        if (value := parsed(reply, shape)) is None:
            raise self.unanswered(doing, f"HTTP {reply.status_code} with a body of the wrong shape")
        return value

    def unanswered(self, doing: str, why: str, pod_id: str | None = None) -> Unanswered:
        return Unanswered(f"{self.title} gave no usable answer when asked to {doing}: {why}.", pod_id)

    def text(self, value: object, limit: int = 300) -> str:
        """One printable line without our secrets."""
        text = value if isinstance(value, str) else ""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return "".join(filter(str.isprintable, one_line(text[: 4 * limit])))[:limit]

    def log(self, lines: list[str]) -> str:
        return "\n".join(self.text(line) for line in lines[-100:])[-MAX_LOG_CHARS:] or "The host's log is empty."

    def machine(self, **facts: object) -> Machine:
        """The facts that are present and fit for a record."""
        texts = {name: self.text(fact, 100) for name, fact in facts.items() if self.text(fact, 100)}
        numbers = {name: fact for name, fact in facts.items() if isinstance(fact, int | float) and amount(fact)}
        return {**texts, **numbers}

    def _read_clock(self, reply: requests.Response) -> None:
        try:
            skew_s = email.utils.parsedate_to_datetime(reply.headers["Date"]).timestamp() - time.time()
        except (KeyError, ValueError, OverflowError):
            return
        self.skew_s = skew_s if abs(skew_s) > CLOCK_NOISE_S else 0.0


def overridden(variable: str) -> str:
    """The address in this environment variable, if it is set."""
    url = os.environ.get(variable, "").strip().rstrip("/")
    if url and not re.fullmatch(r"https://[\w.:/-]+|http://(127\.0\.0\.1|localhost)(:\d+)?(/[\w./-]*)?", url):
        raise CloudError(f"{variable} must be an https:// address, or an http:// one on this machine.")
    return url


def parsed(reply: requests.Response, shape: type[T]) -> T | None:
    try:
        # Not msgspec's parser: Vast.ai's server is Python, which writes NaN for a missing number.
        return msgspec.convert(reply.json(), shape)
    except (ValueError, RecursionError):
        return None


def amount(value: object) -> float | None:
    """A price, size or time that can be true. Zero stands for "not known" on both clouds."""
    return float(value) if isinstance(value, int | float) and value is not True and 0 < value < 1e12 else None


def dig(value: Any, *path: str | int) -> Any:
    """A nested value, or None: an odd optional field must not hide a pod that bills."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def address(host: object, port: object, user: object) -> tuple[Address, ...]:
    """The address if it is whole, and safe on the command line of `ssh`."""
    if not (isinstance(host, str) and isinstance(user, str) and re.fullmatch(r"[0-9]{1,5}", str(port))):
        return ()
    names = re.fullmatch(r"\w[\w.:-]{0,252}", host.strip(), re.ASCII) and re.fullmatch(r"\w[\w.-]*", user, re.ASCII)
    return (Address(host.strip(), int(str(port)), user),) if names and 0 < int(str(port)) < 65536 else ()
