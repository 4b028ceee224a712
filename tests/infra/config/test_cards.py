import re

import pytest

from gpubench.errors import GpubenchError
from gpubench.infra import clouds
from gpubench.infra.clouds.base import Need
from gpubench.infra.clouds.list_prices import list_offer
from gpubench.infra.config.cards import find_card, load_cards
from tests.standins import gpu

L4 = """[l4]
device_pattern = 'NVIDIA L4$'
memory_gb = 24
sheet = { memory_gbps = 300 }
runpod = { id = "NVIDIA L4", secure = 0.43, date = 2026-10-03 }
"""
DEVICES = {
    "NVIDIA GeForce RTX 3060": ["rtx3060"],
    "NVIDIA GeForce RTX 3090": ["rtx3090"],
    "NVIDIA GeForce RTX 4090": ["rtx4090"],
    "NVIDIA GeForce RTX 5090": ["rtx5090"],
    "NVIDIA A100-SXM4-80GB": ["a100"],
    "NVIDIA H100 80GB HBM3": ["h100"],
    "gfx942:sramecc+:xnack-": ["mi300x"],
    "Radeon RX 7900 XTX": ["rx7900xtx"],
    "NVIDIA GeForce RTX 3060 Ti": ["rtx3060ti"],
    "NVIDIA GeForce RTX 4090 D": ["rtx4090d"],
    "NVIDIA GeForce RTX 5090 Laptop GPU": [],
    "NVIDIA A100-SXM4-40GB": ["a100sxm40"],
    "NVIDIA H100 PCIe": ["h100pcie"],
    "NVIDIA GH200 480GB": [],
}


def project(folder, text):
    (folder / "cards.toml").write_bytes(text.encode())
    return folder


@pytest.mark.parametrize("name", ["rtx4090", "RTX 4090", " rtx-4090\n", "RTX_4090", "NVIDIA GeForce RTX 4090"])
def test_a_card_as_people_spell_it(name):
    assert find_card(name).name == "rtx4090"


def test_an_unknown_card_gets_the_nearest():
    with pytest.raises(GpubenchError, match="Did you mean 'h100'"):
        find_card("h1000")


def test_a_pattern_matches_one_exact_model():
    cards = load_cards().values()
    matches = {name: [card.name for card in cards if re.search(card.device_pattern, name, re.I)] for name in DEVICES}
    assert matches == DEVICES


def test_each_card_is_known_by_its_drivers_name_and_by_no_other_cards():
    cards = load_cards().values()
    for card in filter(lambda card: card.sold_on, cards):
        name = gpu.device_name(card)
        assert [each.name for each in cards if re.search(each.device_pattern, name, re.I)] == [card.name]
        assert find_card(card.title) is find_card(card.name.upper()) is card


def test_the_clouds_know_only_our_cards_and_vast_by_its_sdks_names():
    from vastai.data import query

    assert {name for cloud in clouds.PAID_CLOUDS for name in clouds.vendor(cloud).cards} <= set(load_cards())
    named = {value for value in vars(query).values() if isinstance(value, str)}
    assert {sold.id for sold in clouds.vendor("vast").cards.values()} - named == {"B300"}  # gpuhunt has it


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("4090", "rtx4090"),
        ("RTX A6000", "a6000"),
        ("A100-80GB", "a100"),
        ("A100_SXM4", "a100"),
        ("a100 40gb", "a100sxm40"),
        ("H100 SXM", "h100"),
        ("H100-PCIe", "h100pcie"),
        ("RTX 6000 Ada", "rtx6000ada"),
        ("RTX 4070S", "rtx4070super"),
        ("MI300X", "mi300x"),
    ],
)
def test_the_names_that_people_type(typed, name):
    assert find_card(typed).name == name


@pytest.mark.parametrize(
    "text",
    [
        L4,
        L4.replace(" ", "\xa0"),
        "\ufeff" + L4.replace("\n", "\r\n"),
        L4.replace("memory_gb = 24", 'MemoryGB\t=\t"24"').replace("runpod", "RunPod").replace("[l4]", "[L4]"),
        L4.replace("2026-10-03", '"2026-10-03"'),
    ],
)
def test_a_project_adds_a_card(tmp_path, text):
    card = find_card("NVIDIA L4", project(tmp_path, text))
    assert card.for_record() == {
        "name": "l4",
        "device_pattern": "NVIDIA L4$",
        "memory_gb": 24,
        "l2_mib": None,
        "sheet": {"memory_gbps": 300},
    }
    offer = list_offer("runpod", Need(card=card, tier="secure", disk_gb=72))
    assert (offer.usd_per_hour, offer.listed_on) == (pytest.approx(0.44), "2026-10-03")
    assert list_offer("runpod", Need(card=card)) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (L4.replace("memory_gb =", "memroy_gb ="), "Did you mean 'memory_gb'"),
        (L4.replace("0.43", '"0,43"'), r"runpod\.secure"),
        (L4.replace("0.43", "-1"), r"runpod\.secure"),
        (L4.replace("24", "nan"), "memory_gb"),
        (L4.replace(", date = 2026-10-03", ""), "needs its `date`"),
        (L4.replace("L4$", "L4("), "not a regular expression"),
        (L4 + L4.replace("[l4]", "[L4]"), "also called 'l4'"),
        (L4 + L4.replace("[l4]", "[l4b]\naliases = ['L4']"), "could be l4 or l4b"),
        (L4.replace("[l4]", ""), "heading"),
        ("[l4", "Cannot read"),
        ("".join(f"[c{index}]\n" for index in range(201)), "limit is 200"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=range(12),
)
def test_a_bad_card_names_the_cause(tmp_path, text, message):
    with pytest.raises(GpubenchError, match=message):
        find_card("NVIDIA L4", project(tmp_path, text))
