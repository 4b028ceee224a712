"""Trying, on a real account and for a few cents, what the rest of `infra` assumes about a cloud."""

import re
import shlex
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock, clouds
from gpubench.infra.clouds import boot
from gpubench.infra.clouds.base import PYTORCH_IMAGE, CloudError
from gpubench.infra.config import cards, names
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import overview
from gpubench.infra.remote import admission, download, ssh, uploads
from gpubench.infra.rental import deadlines, ending, listings, rentals, renting, store
from gpubench.infra.rental.events import Reason
from gpubench.infra.rental.state import Attempt
from gpubench.infra.rental.store import Lease
from gpubench.text import Say

STACK = "selfcheck"
WATCHDOG_S = 90.0
TRAFFIC_S = 120.0
_RUN = "19700101T000000Z"


class Verdict(NamedTuple):
    assumption: str
    held: bool
    evidence: str


class Broken(GpubenchError):
    """The assumption does not hold."""


def check(project: Path, settings: Settings, say: Say) -> Iterator[Verdict]:
    """Rents two pods, one after the other, under the usual budget and guard. Neither outlives the call."""
    lease = store.create(names.new_tag(STACK), STACK, project)
    try:
        renting.configure(lease, project, settings)
        trial = _Trial(lease, say)
        yield _judge("A new pod is listed, under its name, within the settling time", trial.listed)
        yield _judge("The account's key terminates a pod that is still booting", trial.terminated)
        yield (booted := _judge("The start script brings up SSH and Python, and the host is admitted", trial.boots))
        if not booted.held:
            return
        yield _judge("The cloud names the account, so that a rotated key can prove a pod gone", trial.account)
        yield _judge("The billed rate is the quoted one", trial.rate)
        yield _judge("The boot is as quick as quoted", trial.quick)
        yield _judge("The device is the card that was asked for, and admission can read all of it", trial.device)
        yield _judge("The image has the compiler", trial.image)
        yield _judge("The host's log can be read", trial.log)
        yield _judge("The cloud prices our cards in one listing", trial.prices)
        if overview.catalogue() and clouds.vendor(trial.cloud.name).public_prices:
            yield _judge("Its prices can be had without a key", trial.public_prices)
        if trial.attempt.usd_once:
            yield _judge("The cloud's count of traffic agrees with the pod's", trial.traffic)
        yield _judge("The pod has a key of its own, and not the account's", trial.no_account_key)
        yield _judge("Results can be downloaded over SSH", trial.copies)
        if settings.upload_url:
            yield _judge("The pod's uploads can be read back", trial.uploaded)
        yield _judge("`extend` reaches the pod and a stateless `reap`", trial.extends)
        yield _judge("The watchdog ends its own pod at the deadline", trial.watchdog)
    finally:
        rentals.release(lease, say)


def _judge(assumption: str, trial: Callable[[], str]) -> Verdict:
    try:
        return Verdict(assumption, True, trial())
    except (Broken, ssh.Unreachable, download.BadCopy, ending.StillBilling, renting.NoUsableHost) as error:
        return Verdict(assumption, False, str(error))


class _Trial:
    def __init__(self, lease: Lease, say: Say) -> None:
        self.lease, self.say = lease, say
        self.cloud = clouds.open_paid(lease.settings.cloud[0])

    @property
    def attempt(self) -> Attempt:
        return self.lease.attempts[-1]

    def listed(self) -> str:
        renting.rent(self.lease, self.say, lambda: False, wait=False)
        seconds = self._until(lambda: self.attempt.seen, self.lease.settings.settle_seconds, "It was not listed")
        return f"after {seconds:.0f} s; this machine's clock is {abs(self.cloud.skew_s):.0f} s off the cloud's"

    def terminated(self) -> str:
        started = clock.monotonic()
        ending.abandon(self.lease, self.attempt, "the check is done with it", self.say)
        return f"it left the listing after {clock.monotonic() - started:.0f} s"

    def boots(self) -> str:
        attempt = renting.rent(self.lease, self.say, lambda: False)
        return f"usable {clock.duration(self.lease.now() - attempt.created)} after renting, {self._ask('python3 -V')}"

    def account(self) -> str:
        if not self.attempt.account:
            raise Broken("It does not, so keep a key until its pods are destroyed.")
        return "it does"

    def rate(self) -> str:
        attempt, pod = self.attempt, clock.patiently(partial(self.cloud.get, self.attempt.pod_id or ""))
        if not pod or not pod.usd_per_hour:
            raise Broken("The cloud does not say what it bills.")
        evidence = f"quoted ${attempt.quoted_usd_per_hour:.4f}/h, billed ${pod.usd_per_hour:.4f}/h"
        if pod.usd_per_hour > attempt.quoted_usd_per_hour * 1.01:
            raise Broken(evidence)
        return evidence

    def device(self) -> str:
        """`boots` has failed already if the check rejected every host."""
        admitted = msgspec.convert(self.attempt.admission, admission.Admission)
        if admitted.findings:
            raise Broken("; ".join(admitted.findings))
        return ", ".join(gpu.name or "" for gpu in admitted.found.gpus)

    def image(self) -> str:
        compiler = "nvcc" if (self.attempt.admission or {})["expected"]["vendor"] == "nvidia" else "hipcc"
        tests = {compiler: f"command -v {compiler}"}
        if self.lease.settings.image == PYTORCH_IMAGE:
            tests["PyTorch"] = "python3 -c 'import torch'"
        if lacking := [name for name, test in tests.items() if not self._ask(f"{test} && echo has").endswith("has")]:
            raise Broken(f"It lacks {' and '.join(lacking)}.")
        return f"it has {' and '.join(tests)}"

    def quick(self) -> str:
        usual_s = boot.seconds(self.lease.settings.image, self.attempt.machine.get("down_mbits"))
        evidence = f"{clock.duration(self.attempt.since - self.attempt.created)}, against {clock.duration(usual_s)}"
        if self.attempt.since - self.attempt.created > usual_s:
            raise Broken(f"{evidence}. Later quotes will allow for that.")
        return evidence

    def log(self) -> str:
        if "gpubench: ready" not in (log := self.cloud.logs(self.attempt.pod_id or "")):
            raise Broken(f"The start script's last line is not in it: {log[-200:]!r}")
        return "it has the start script's lines"

    def traffic(self) -> str:
        """The cloud's count also has the image's pull, which the pod cannot see."""
        attempt, text = self.attempt, self._ask("cat traffic 2>&-")
        own_usd = int(text) / 3_600_000 * attempt.quoted_usd_per_hour if re.fullmatch(r"[0-9]{1,15}", text) else 0.0
        self._until(lambda: self.attempt.traffic_usd >= own_usd / 2, TRAFFIC_S, "The cloud had counted too little")
        evidence = f"${self.attempt.traffic_usd:.5f} by the cloud, ${own_usd:.5f} by the pod"
        if self.attempt.traffic_usd > 2 * own_usd + 4 * attempt.usd_once:
            raise Broken(evidence)
        return evidence

    def prices(self) -> str:
        known = overview.overviews(Path(self.lease.project))[self.cloud.name]
        if not known.prices:
            raise Broken(known.problem or "It lists none.")
        return f"{len({each.card for each in known.prices})} cards of {len(clouds.vendor(self.cloud.name).cards)}"

    def public_prices(self) -> str:
        name = self.cloud.name
        fetch, sold = clouds.vendor(name).public_prices, [card for card in cards.load_cards().values() if card.on(name)]
        try:
            found = fetch(sold, overview.catalogue()) if fetch else []
        except CloudError as error:
            raise Broken(str(error)) from None
        if not found:
            raise Broken("None came, so without a key `fab cards` has only list prices.")
        return f"{len({each.card for each in found})} cards of {len(sold)}"

    def no_account_key(self) -> str:
        """The start script's environment comes here to be searched: the key must not go there."""
        environment = self._ask(
            'for p in /proc/[0-9]*; do [ "$(readlink $p/cwd)" = "$(pwd -P)" ] && tr "\\0" "\\n" <$p/environ; done 2>&-'
        )
        if any(key in environment for key in clouds.account_keys()):
            raise Broken("The account's key is in the pod's environment. Replace that key now.")
        variable = clouds.vendor(self.cloud.name).pod_key_variable
        if not (own := re.search(rf"^{variable}(?==.)", environment, re.MULTILINE)):
            raise Broken("The pod has no key, so its watchdog cannot end it.")
        return f"its own is in {own[0]}"

    def copies(self) -> str:
        self.lease.set(runs={_RUN: True})  # it is no result, so nothing else is to download it
        self._ask(
            f"mkdir -p runs/{_RUN} jobs/{_RUN} && echo 0 >jobs/{_RUN}/rc && echo '{{}}' >runs/{_RUN}/run.json && "
            f"echo {self.lease.tag} >runs/{_RUN}/log.txt"
        )
        source = download.Source(self.lease.login(self.attempt), self.attempt.root)
        with tempfile.TemporaryDirectory() as folder:
            report = download.download(
                source, Path(folder), done=set(), admit=lambda _: None, keep_going=lambda now: now.silent_s < 30
            )
            if [run.stamp for run in report.runs if run.finished] != [_RUN]:
                raise Broken("The trial run did not arrive.")
        return "a trial run arrived, with its checksums"

    def uploaded(self) -> str:
        def arrived() -> bool:
            with tempfile.TemporaryDirectory() as folder:
                uploads.read_back(self.lease.settings.upload_url or "", STACK, Path(folder))
                return any(self.lease.tag in log.read_text() for log in Path(folder).glob(f"{_RUN}/log.txt"))

        return f"after {self._until(arrived, 60, 'Nothing had arrived'):.0f} s"

    def extends(self) -> str:
        attempt = self.attempt
        deadlines.move(self.lease, attempt, min(attempt.deadline + 5, attempt.limit), attempt.budget_usd)
        attempt = self.attempt
        name = next((pod.name for pod in clock.patiently(self.cloud.pods) if pod.id == attempt.pod_id), "")
        parsed, on_pod = names.parse(name), self._ask("cat deadline").partition(" ")[0]
        if not parsed or parsed.limit < int(attempt.deadline) or on_pod != str(int(attempt.deadline)):
            raise Broken(f"The deadline is {attempt.deadline:.0f}; the pod has {on_pod!r:.30} and is named {name!r}.")
        return f"it is listed as {name}"

    def watchdog(self) -> str:
        """Only the pod is told of this deadline, so nothing else can be what ends it."""
        deadlines.write_on_pod(self.lease, self.attempt, self.lease.now())
        seconds = self._until(lambda: not self.attempt.wanted, WATCHDOG_S, "It was still there, or only stopped,")
        if self.attempt.reason is not Reason.VANISHED:
            raise Broken(f"It could not delete itself: {self.attempt.why}")
        return f"it left the listing after {seconds:.0f} s"

    def _ask(self, script: str) -> str:
        with ssh.connect(self.lease.login(self.attempt)) as connection:
            return ssh.run(connection, f"cd {shlex.quote(self.attempt.root)}; . ./env.sh; {script}").text.strip()

    def _until(self, condition: Callable[[], bool], seconds: float, otherwise: str) -> float:
        started = clock.monotonic()
        while (elapsed := clock.monotonic() - started) < seconds:
            clock.patiently(partial(listings.observe, self.lease, self.cloud))
            if condition():
                return elapsed
            clock.sleep(min(0.25 + elapsed / 2, 3.0))
        raise Broken(f"{otherwise} after {seconds:.0f} s.")
