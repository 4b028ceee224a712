"""The Pulumi program: check the settings, show the cost, then declare a Lease and a Pod."""

import importlib.util
import json
import os
from pathlib import Path

import msgspec
import pulumi

from gpubench.errors import GpubenchError
from gpubench.infra import clock
from gpubench.infra.clouds.base import NoKey, NoStock
from gpubench.infra.config import settings, tools
from gpubench.infra.config.settings import Settings
from gpubench.infra.pricing import market, quotes
from gpubench.infra.pulumi import process
from gpubench.infra.rental import guard, store


def main() -> None:
    try:
        project, stack = settings.project_root(), pulumi.get_stack()
        _check_state(project)
        # A stack that is refused has nothing to destroy, and must not take the selection from one that has.
        worth_selecting = any(lease.billing for lease in store.of_stack(stack, project))
        try:
            _declare(project, stack, _settings(project, stack))
            worth_selecting = True
        finally:
            if worth_selecting:
                _select(project, stack)
    except GpubenchError as error:
        raise pulumi.RunError(str(error)) from None


def _check_state(project: Path) -> None:
    """Pulumi takes `~` from the password file. Under another HOME, a later `destroy` could find an empty stack."""
    if os.environ.get("PULUMI_BACKEND_URL") or not store.has_own_state(project):
        return
    if (account := tools.account_home()) and Path(account).resolve() != Path.home().resolve():
        raise GpubenchError(
            "HOME is not your account's home folder, so this `pulumi` keeps its state where `fab` does not look. "
            "Use the project's own: source .venv/bin/activate"
        )


def _select(project: Path, stack: str) -> None:
    """`up -s X` does not select X, and a bare `destroy` would then report success on some other stack."""
    if pulumi.runtime.is_dry_run() or os.environ.get(tools.HAND_OVER_ENV):
        return
    if not process.select(project, stack):
        pulumi.log.warn(f"Could not select this stack. Name it when you end it: pulumi destroy -s {stack}")


def _settings(project: Path, stack: str) -> Settings:
    try:
        overrides = msgspec.json.decode(os.environ.get(settings.OVERRIDES_ENV) or "{}", type=dict[str, object])
    except msgspec.MsgspecError as error:
        raise GpubenchError(f"{settings.OVERRIDES_ENV} must be a JSON object of settings: {error}") from None
    # Pulumi passes over a misplaced line and picks between two spellings of one name, in silence.
    if settings.pulumi_file(project, stack) != settings.NO_SETTINGS:
        settings.load(project, stack, overrides)
    config = json.loads(os.environ.get("PULUMI_CONFIG") or "{}")
    return settings.resolve(project, stack, config.items(), overrides)


def _declare(project: Path, stack: str, chosen: Settings) -> None:
    if chosen.on_ready and not importlib.util.find_spec("pulumi_command"):
        raise GpubenchError("onReady needs a package that is not installed: pip install pulumi-command")
    live = next((lease for lease in store.of_stack(stack, project) if lease.current), None)
    if live and not pulumi.runtime.is_dry_run():
        live.claim(project)
        guard.revive(live)
    if live and live.current and live.settings == chosen:
        rate, until = quotes.usd(live.current.usd_per_hour), clock.moment(live.current.deadline)
        pulumi.log.info(f"Rented at {rate}/h until {until}; {quotes.usd(live.spent_usd())} so far.")
    elif pulumi.runtime.is_dry_run() or chosen.free:
        _show_cost(project, chosen, refuse=not live)
    lease_inputs = {"stack": stack, "clouds": list(chosen.cloud), "settleSeconds": chosen.settle_seconds}
    lease = pulumi.CustomResource("gpubench:index:Lease", "lease", lease_inputs)
    outputs = ("cloud", "podId", "host", "port", "usdPerHour", "deadline")
    pod_inputs = {"tag": lease.id, "stack": stack, "settings": json.loads(msgspec.json.encode(chosen))}
    if os.environ.get(tools.HAND_OVER_ENV):
        pod_inputs["stackSettings"] = json.loads(msgspec.json.encode(settings.load(project, stack)))
    pod = pulumi.CustomResource("gpubench:index:Pod", "pod", pod_inputs | dict.fromkeys(outputs))
    for name in outputs:
        value = getattr(pod, name)
        pulumi.export(name, value.apply(clock.moment) if name == "deadline" else value)


def _show_cost(project: Path, chosen: Settings, refuse: bool) -> None:
    options = list(market.options(project, chosen))
    if chosen.free:
        pulumi.log.info(f"Free. It ends after {clock.duration(chosen.max_minutes * 60)} (maxMinutes).")
        return
    lines = [
        quotes.describe(each.quote) if each.quote else f"{each.cloud} {each.tier}: {each.problem}" for each in options
    ]
    pulumi.log.info(
        "\n".join([f"{chosen.card}, with a budget of {quotes.usd(chosen.budget_usd)}:", *lines, quotes.WORST_CASE_NOTE])
    )
    try:
        quoted = market.choose(options, chosen)
    except (NoKey, NoStock) as error:
        # A preview is how people without an account see prices, and stock comes and goes by the minute.
        pulumi.log.warn(f"`up` would rent nothing now. {error}")
    except quotes.OverBudget:
        if refuse:
            raise
    else:
        pulumi.log.info(f"`up` will take {quotes.describe(quoted)}")
