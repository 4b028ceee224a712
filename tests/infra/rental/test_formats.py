"""What users have stored must open in every later release. Never edit `format1/`: a new format gets a new folder."""

import json
import time
from pathlib import Path

import msgspec
import pytest

from gpubench.errors import GpubenchError
from gpubench.infra.config import names
from gpubench.infra.pulumi import provider
from gpubench.infra.rental import ending
from gpubench.infra.rental import store as leases

SAMPLES = Path(__file__).with_name("format1")
LEASE = json.loads((SAMPLES / "lease.json").read_text())
RESOURCES = json.loads((SAMPLES / "resources.json").read_text())
KEY = "sample-key"  # the samples hold its fingerprint


def store(lease):
    folder = leases.root() / lease["tag"]
    folder.mkdir(parents=True)
    (folder / "lease.json").write_text(json.dumps(lease))


def test_a_lease_opens_whole():
    store(LEASE)
    [lease] = leases.of_stack("rtx5090")
    opened = json.loads(msgspec.json.encode(lease))
    assert {name for name in LEASE if opened.get(name) != LEASE[name]} <= {"format", "attempts", "settings"}
    assert LEASE["settings"].items() <= opened["settings"].items()
    for old, new, attempt in zip(LEASE["attempts"], opened["attempts"], lease.attempts, strict=True):
        flags = {"ready": attempt.ready, "ended": attempt.ended, "doomed": attempt.detail or None}
        assert old.items() <= (new | flags | {"used": attempt.holds_results, "emptied": attempt.drained}).items()
    assert lease.billing == [lease.current] == lease.attempts[1:]
    assert names.parse(lease.current.name) == (lease.tag, "rtx5090", int(lease.current.deadline))


def test_a_host_that_failed_earlier_takes_no_run_of_the_live_pod_with_it(tmp_path):
    failed, live = LEASE["attempts"]
    store(LEASE | {"project": str(tmp_path), "runs": {"running": False}, "attempts": [failed | {"root": "/a"}, live]})
    [lease] = leases.everything()
    ending.catch_up(lease)
    assert lease.attempts[0].accounted and not lease.lost


def test_a_later_format_is_refused_and_left_as_it_is(stack):
    store(LEASE | {"format": 3})
    for state in (RESOURCES["lease"]["outputs"], RESOURCES["lease"]["outputs"] | {"format": 2.0}):
        with pytest.raises(GpubenchError, match=r"has format [23]"):
            stack.leases.delete(state)
    assert json.loads((leases.root() / LEASE["tag"] / "lease.json").read_text())["format"] == 3


@pytest.mark.parametrize("with_lease", [True, False], ids=["here", "on another machine"])
def test_pulumis_state_keeps_and_ends_its_pod(vast, stack, monkeypatch, with_lease):
    lease, pod = (provider._plain(provider._struct(each)) for each in RESOURCES.values())
    behind_s = time.time() - pod["outputs"]["created"] - 100
    vast.clock = lambda: time.time() - behind_s
    vast.accounts[KEY] = "an account that only the fingerprint can vouch for"
    monkeypatch.setenv("VAST_API_KEY", KEY)
    assert vast.plant(pod["outputs"]["podName"], KEY).id == pod["outputs"]["podId"]
    if with_lease:
        store(LEASE | {"project": str(stack.project)})
    assert [provider.KINDS[each["type"]] for each in RESOURCES.values()] == [type(stack.leases), type(stack.pods)]
    assert stack.leases.diff(lease["outputs"], lease["inputs"]) == "none"
    del pod["outputs"]["settings"]["diskGb"]  # as if only a later release had this setting
    assert stack.pods.diff(pod["outputs"], pod["inputs"]) == "none"
    assert stack.pods.read(pod["outputs"]) == pod["outputs"]
    stack.state = {"lease": lease["outputs"], "pod": pod["outputs"]}
    stack.destroy()
    assert not vast.billing()
    assert not leases.everything()
