import re

import pytest
import yaml

from gpubench.errors import GpubenchError
from gpubench.infra.clouds.base import Need
from gpubench.infra.clouds.list_prices import list_offer
from gpubench.infra.config.cards import find_card, load_cards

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
    "NVIDIA GeForce RTX 3060 Ti": [],
    "NVIDIA GeForce RTX 4090 D": [],
    "NVIDIA GeForce RTX 5090 Laptop GPU": [],
    "NVIDIA A100-SXM4-40GB": [],
    "NVIDIA H100 PCIe": [],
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


def test_every_card_has_a_stack_and_every_rented_one_a_dated_price(checkout):
    for name, card in load_cards().items():
        stack = yaml.safe_load((checkout / "stacks" / f"Pulumi.{name}.yaml").read_text())
        assert stack["encryptionsalt"]
        assert stack["config"]["gpubench:card"] == name
        tiers = [Need(card=card, tier=tier) for tier in ("community", "secure")]
        priced = any(list_offer(cloud, need) for cloud in ("runpod", "vast") for need in tiers)
        assert priced == (stack["config"]["gpubench:cloud"] != "ssh")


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
        (L4 + L4.replace("[l4]", "[l4b]"), "could be l4 or l4b"),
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
