import re

import pytest

from gpubench.infra.config.cards import load_cards
from gpubench.infra.pricing import overview
from tests.bench.helpers import make_project
from tests.infra.support import pulumi, task
from tests.standins.catalogue import Catalogue
from tests.standins.fixtures import serving


@pytest.fixture(autouse=True)
def anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(overview, "WAIT_S", 60)


@pytest.fixture
def catalogue(monkeypatch, vast):
    monkeypatch.delenv("VAST_API_KEY")
    with serving(Catalogue(), monkeypatch) as server:
        yield server


def row(output, card):
    return " ".join(re.search(rf"(?m)^ *{card} .*", output)[0].split())


def test_with_keys_every_card_costs_three_requests_and_then_none(runpod, vast):
    output = task("cards")
    assert all(
        "offer" in row(output, name) or "high" in row(output, name) for name in load_cards() if name != "rx7900xtx"
    )
    assert row(output, "h100").startswith("h100 H100 SXM 80 GB 80 GB $2.20 vast community 5 offers")
    assert "$2.39 runpod secure high" in row(output, "mi300x")
    assert row(task("cards"), "h100") == row(output, "h100")
    assert len(runpod.requests + vast.requests) == 3


def test_without_a_key_prices_are_public_ones(catalogue, vast):
    catalogue.rows += ["AMD Instinct MI300X OAM,EU-RO-1,nan,,,1,,,False,,,", "torn,row"]
    output = task("cards")
    assert "$2.99 runpod secure 2 places" in row(output, "mi300x")
    assert "vast community 5 offers" in row(output, "h100")
    assert re.search(r"mi300x +runpod +secure +\$3\.00 +list price", task("cost", "--stacks", "mi300x"))
    assert (len(catalogue.paths), len(vast.requests)) == (2, 1)


def test_a_rehearsal_fetches_no_catalogue_and_shows_dated_prices():
    output = task("cards")
    assert "$7.99 runpod secure list price, 2026-11-25" in row(output, "b200")
    assert "RunPod: list prices only. For live ones, set RUNPOD_API_KEY." in output


def test_a_silent_catalogue_is_given_up_and_not_asked_again(catalogue, monkeypatch):
    monkeypatch.setattr(overview, "WAIT_S", 0.2)
    catalogue.silent = True
    for _ in range(2):
        output = task("cards")
        assert "list price" in row(output, "mi300x")
        assert "RunPod: list prices only. No prices came" in output
    assert len(catalogue.paths) <= 1


def test_a_card_gets_a_stack_that_pulumi_knows(tmp_path, monkeypatch):
    assert "gpubench init" in task("cards", "--add", "l40s", code=2)
    monkeypatch.chdir(project := make_project(tmp_path / "project"))
    assert "pulumi up -s l40s.x2" in task("cards", "--add", "L40S:2")
    assert pulumi(project, "config", "get", "gpuCount", "-s", "l40s.x2").strip() == "2"
    assert "has a stack file already" in task("cards", "--add", "h100", code=2)
