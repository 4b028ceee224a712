import shutil

import pytest

from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from gpubench.infra.config import regions, settings
from gpubench.infra.config.settings import Settings, parse

CLEAN = "config:\n  gpubench:card: rtx4090\n  gpubench:cloud: [runpod, vast]\n  gpubench:budgetUsd: 0.5\n"


def load(folder, data):
    (folder / "stacks").mkdir(exist_ok=True)
    (folder / "stacks" / "Pulumi.mine.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
    return settings.load(folder, "mine")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("gpubench:", ""),
        CLEAN.replace("budgetUsd", "Budget_USD"),
        CLEAN.replace("0.5", '"0.50"'),
        CLEAN.replace("0.5", "$0.50  # enough"),
        CLEAN.replace("0.5", ".5 USD"),
        CLEAN.replace(": 0.5", ":\t0.5\t"),
        CLEAN.replace("[runpod, vast]", "RunPod, Vast.ai"),
        CLEAN.replace("[runpod, vast]", "\n    - runpod\n    - vast\n    - runpod"),
        CLEAN + "  pulumi:tags: {a: b}\n  image:\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    assert load(tmp_path, text) == Settings(card="rtx4090", cloud=("runpod", "vast"), budget_usd=0.5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("budgetUsd: 0,50", "a comma could mean"),
        ("budgetUsd: 1,000", "a comma could mean"),
        ("budgetUsd: -1", "more than 0"),
        ("budgetUsd: 0", "more than 0"),
        ("budgetUsd: .nan", "expected a number"),
        ("budgetUsd: 1e999", "at most"),
        ("budgetUsd: €5", "expected a number"),
        ("budgetUsd:", "expected a number"),
        ("budgetUsd: [1, 2]", "one plain value"),
        ("maxMinutes: 010", "octal"),
        ("maxMinutes: 1h", "expected a number"),
        ("maxMinutes: 1:30", "expected a number"),
        ("budgetUds: 1", "Did you mean 'budgetUsd'"),
        ("gpubnch:budgetUsd: 1", "Did you mean 'gpubench'"),
        ("CARD: h100", "card is given twice"),
        ("cloud: runpd", "Did you mean 'runpod'"),
        ("cloud: [runpod, local]", "cannot be part of a list"),
        ("tier: []", "one or more"),
        ("wholeMachine: maybe", "true or false"),
        ("diskGb: 20.5", "whole number"),
        ("host: -oProxyCommand=x", "user@name:port"),
        ("host: box:99999", "user@name:port"),
        ("image: a b", "an image's name"),
        ("uploadUrl: ftp://example.org", "http://"),
    ],
)
def test_a_bad_setting_names_the_file_and_the_cause(tmp_path, line, message):
    with pytest.raises(GpubenchError, match=rf"Pulumi\.mine\.yaml: .*{message}"):
        load(tmp_path, f"config:\n  card: rtx4090\n  {line}\n")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN + "maxMinutes: 5\n", "Pulumi would ignore `maxMinutes`"),
        ("config:\n  card:rtx4090\n", "with the space"),
        ("config:\n\tcard: rtx4090\n", "Cannot read it"),
        (CLEAN.replace(": 0.5", ":\u00a00.5"), "Line 4 has a no-break space"),
        (CLEAN.encode("utf-16"), "Cannot read it"),
        ("config:\n  cloud: vast\n", "needs a `card`"),
        ("#" * 100_000, "limit of 64 KiB"),
        ("config: " + "[" * 30_000, "Cannot read it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_never_read_as_the_defaults(tmp_path, data, message):
    with pytest.raises(GpubenchError, match=message):
        load(tmp_path, data)


def test_a_secret_in_the_upload_address_is_refused_without_being_shown():
    with pytest.raises(GpubenchError, match="GPUBENCH_UPLOAD_KEY") as refused:
        parse([("uploadUrl", "https://me:hunter2@example.org")])
    assert "hunter2" not in str(refused.value)


def test_a_card_without_a_cloud_is_rented_and_not_run_here():
    assert parse([("card", "h100")]).cloud == ("runpod", "vast")
    assert parse([("card", "h100"), ("host", "box")]).cloud == ("ssh",)


def test_pulumis_own_spelling_and_overrides():
    chosen = parse(
        [("card", "l4"), ("gpubench:tier", '["secure"]'), ("gpubench:maxMinutes", "5")], {"maxMinutes": 0.25}
    )
    assert (chosen.tier, chosen.max_minutes) == (("secure",), 0.25)


@pytest.mark.parametrize(
    ("text", "host"),
    [("box", (None, "box", None)), ("me@a.b:2222", ("me", "a.b", 2222)), ("me@[::1]:22", ("me", "::1", 22))],
)
def test_a_host(text, host):
    assert settings.parse_host(text) == host


def test_every_stack_that_we_ship_loads_under_any_spelling(checkout):
    assert [settings.load(checkout, name).card for name in ("RTX 4090", "rtx4090.host2", "local")] == [
        "rtx4090"
    ] * 2 + [None]
    assert all(settings.load(checkout, name) for name in settings.stack_names(checkout))
    with pytest.raises(GpubenchError, match="Did you mean 'rtx5090'"):
        settings.load(checkout, "rtx50900")


def test_the_default_quote_is_for_the_default_suite():
    assert Settings().run_minutes == Request().plan().minutes("standard")


@pytest.fixture
def shipped(tmp_path, checkout):
    return shutil.copytree(checkout / "stacks", tmp_path / "project" / "stacks").parent


@pytest.mark.parametrize(
    ("typed", "stack", "card", "gpus", "budget"),
    [
        ("B200", "b200", "b200", 1, 8),
        ("b200:2", "b200.x2", "b200", 2, 16),
        ("H100: 8", "h100.x8", "h100", 8, 4),
        ("h100:1", "h100", "h100", 1, 4),
        ("4090", "rtx4090", "rtx4090", 1, 1),
        ("l4.x2.host3", "l4.x2.host3", "l4", 2, 1),
    ],
)
def test_any_card_and_count_is_a_stack_and_adding_its_file_changes_nothing(shipped, typed, stack, card, gpus, budget):
    assert settings.find_stack(shipped, typed) == stack
    chosen = settings.load(shipped, stack)
    assert (chosen.card, chosen.gpu_count, chosen.budget_usd, chosen.stated) == (card, gpus, budget, ())
    assert not settings.states(shipped, stack, "maxMinutes")
    if stack not in settings.stack_names(shipped) and "host" not in stack:
        # As Pulumi leaves it.
        shutil.copy(settings.NO_SETTINGS, shipped / "stacks" / f"Pulumi.{stack}.yaml")
        assert settings.load(shipped, stack) == chosen
        assert settings.add_stack(shipped, typed) in settings.stack_names(shipped)
        assert settings.load(shipped, stack) == chosen


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("h1000", "Did you mean 'h100'"),
        ("l40z", "'l40'.*'l40s'"),
        ("h100:0", "count in 'h100:0'.*more than 0"),
        ("h100:1.5", "whole number"),
        ("h100:", "expected a number"),
        ("local:2", "is for rented cards"),
        ("../x", "Unknown stack or card"),
    ],
)
def test_a_bad_stack_names_the_cause(shipped, typed, message):
    with pytest.raises(GpubenchError, match=message):
        settings.load(shipped, typed)


@pytest.mark.parametrize("text", ["", "config:\n", "# card: rtx4090\n", "config:\n  budgetUsd: 2\n"])
def test_a_file_that_names_no_machine_does_not_mean_this_one(shipped, text):
    (shipped / "stacks" / "Pulumi.rtx4090.yaml").write_text(text)
    with pytest.raises(GpubenchError, match=r"rtx4090\.yaml.*names no `card`, `cloud` or `host`"):
        settings.load(shipped, "rtx4090")


def test_a_region_as_people_type_it():
    chosen = settings.parse([("card", "l4"), ("region", "North America; uk, no"), ("maxUsdPerHour", "$1.50/h")])
    assert (regions.countries(chosen.region), chosen.max_usd_per_hour) == (("CA", "GB", "MX", "NO", "US"), 1.5)
    with pytest.raises(GpubenchError, match="two letters"):
        settings.parse([("card", "l4"), ("region", "Germany")])


def test_stating_a_default_binds_and_does_not_replace_a_pod():
    free, bound = (settings.parse([("card", "l4")], each) for each in ({}, {"cloud": "runpod,vast", "bootMinutes": 10}))
    assert (free.binds("cloud"), bound.binds("cloud"), bound.binds("bootMinutes")) == (False, True, True)
    assert (free, settings.built_in(free)) == (bound, settings.built_in(bound))
