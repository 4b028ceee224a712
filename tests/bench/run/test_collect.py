import json
import os
import resource
import signal
from pathlib import Path

import pytest

from gpubench.bench.bundle import workload
from gpubench.bench.run import collect, session
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from gpubench.infra.clouds.base import Address
from gpubench.infra.rental import ending, rentals
from tests.bench.helpers import commit, fab, finish, held_command, rates, records, start, starts, write, write_pack
from tests.bench.relay import Relay
from tests.infra.support import alter
from tests.standins.fixtures import wait_for

COLLECT = ("collect", "--pack", "mine")


@pytest.fixture
def relayed(rent):
    rental = rent()
    direct = rental.attempt.address
    with Relay(direct.port) as relay:
        alter(rental.lease, address=Address(direct.host, relay.port, direct.user))
        yield rental, relay


def collect_here(desk, rental):
    with workload.prepared(Request(pack=str(desk / "mine")), desk) as work:
        return collect.Collector(rental, work, print, print).collect()


def test_an_edit_is_measured_anew_and_the_record_says_where_it_came_from(desk, rent, monkeypatch):
    rent()
    write_pack(desk / "mine", run='echo "$CUDA_ARCH $WORDS" >"$GPUBENCH_OUT/seen"; echo 42 widgets/s')
    head = commit(desk)
    monkeypatch.setenv("CUDA_ARCH", "sm_86")
    text = 'it\'s $(touch owned) `x` "{y}"'
    output = fab(desk, *COLLECT, "--set", f"WORDS={text}", "--label", text)
    write_pack(desk / "mine", run="echo 43 widgets/s")
    fab(desk, *COLLECT, "--stack", "LOCAL")

    first, second = records(desk)
    assert (rates(first), rates(second)) == ([42], [43])
    assert [(run.bundle["commit"], run.bundle["dirty"]) for run in (first, second)] == [(head, False), (head, True)]
    assert (first.label, first.rental["stack"]) == (text, "local")
    assert [path.read_text() for path in desk.glob("results/local/*/files/**/seen")] == [f"sm_86 {text}\n"]
    assert "RESULT" in output
    assert "43" in (desk / "results" / "results.md").read_text()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_collect_is_resumed_by_the_same_command(desk, rent, tmp_path, how):
    rental = rent()
    write_pack(desk / "mine", run=held_command(tmp_path))
    first = start(desk, "fab", *COLLECT)
    wait_for(lambda: starts(tmp_path))
    os.killpg(first.pid, how)
    said = finish(first, 130 if how == signal.SIGINT else -how)
    assert ("re-attaches" in said) == (how == signal.SIGINT)

    second = start(desk, "fab", *COLLECT)
    wait_for(lambda: "Re-attached" in second.stdout.readline())
    (tmp_path / "go").touch()
    finish(second)
    assert [rates(run) for run in records(desk)] == [[42]]
    assert starts(tmp_path) == 1
    assert list(Path(rental.root).glob("jobs/*/home"))


@pytest.mark.parametrize("taken", [False, True], ids=["new", "another rental's folder"])
def test_a_run_is_known_from_its_start_so_that_its_loss_is_named(desk, rent, taken):
    rental, stamp, said = rent(), "20270102T120000Z", []
    write_pack(desk / "mine")
    write(rental.results, {f"{stamp}/run.json": "{}"} if taken else {})
    events = [{"kind": "started", "stamp": stamp}, {"kind": "error"}]
    lines = "".join(f"gpubench:{json.dumps(event)}\n" for event in events)
    write(Path(rental.root), {"said": lines, "env.sh": "cat >/dev/null; cat said; exit"})
    with pytest.raises(GpubenchError):
        collect_here(desk, rental)
    rentals.forget(rental.lease)
    ending.catch_up(rental.lease)
    rentals.report(rental.lease, said.append)
    assert [line for line in said if stamp in line and " is not downloaded" not in line] == []
    assert any(stamp in line for line in said) != taken


def test_each_stage_is_downloaded_as_it_ends(desk, rent, tmp_path):
    rent()
    write_pack(desk / "quick", run="echo 7 widgets/s")
    slow = write_pack(desk / "slow", run=held_command(tmp_path)) / "pack.toml"
    slow.write_text(slow.read_text().replace("'mine'", "'slow'"))
    stages = "".join(f"[[stage]]\nname = '{name}'\npacks = ['../{name}']\n" for name in ("quick", "slow"))
    write(desk, {"suites/two.toml": f"name = 'two'\n{stages}"})
    running = start(desk, "fab", "collect", "--suite", "suites/two.toml")
    wait_for(lambda: [(run.status, rates(run)) for run in records(desk)] == [("running", [7])])
    (tmp_path / "go").touch()
    finish(running)
    assert [(run.status, rates(run)) for run in records(desk)] == [("complete", [7, 42])]


def test_a_connection_cut_in_every_phase_costs_nothing(desk, relayed, tmp_path):
    rental, relay = relayed
    pod = Path(rental.root)
    big = 'head -c 3000000 /dev/urandom | tee "$GPUBENCH_OUT/big" >' + f"'{tmp_path}/big'; "
    write_pack(desk / "mine", run=big + held_command(tmp_path))

    def while_measuring():
        if starts(tmp_path):
            (tmp_path / "go").touch()
        return starts(tmp_path)

    relay.cuts = [
        lambda: relay.received > 100,  # the handshake
        lambda: relay.sent > 100_000,  # the upload
        lambda: any(pod.glob("jobs/*/key")),  # the run has started, and the client has not heard
        while_measuring,
        lambda: relay.received > 1_000_000,  # the download
        lambda: any(pod.glob("jobs/*/home")),  # the pod's last answer, which the client waits for
    ]
    output = fab(desk, *COLLECT)

    assert not relay.cuts
    assert starts(tmp_path) == 1
    assert output.count("RESULT") == 1
    assert [rates(run) for run in records(desk)] == [[42]]
    assert next(desk.glob("results/local/*/files/**/big")).read_bytes() == (tmp_path / "big").read_bytes()
    rental.lease.reload()
    assert list(rental.lease.runs.values()) == [True]


def test_a_link_that_goes_silent_is_noticed(desk, relayed, monkeypatch):
    rental, relay = relayed
    write_pack(desk / "mine")
    monkeypatch.setattr(session, "SILENCE_S", 3)
    messages = []

    def show(text):
        relay.silent = relay.silent or not messages

    def say(text):
        messages.append(text)
        relay.silent = False

    with workload.prepared(Request(pack=str(desk / "mine")), desk) as work:
        result = collect.Collector(rental, work, say, show).collect()
    assert rates(result.run) == [42]
    assert "Trying again" in messages[0]


def test_two_terminals_share_one_run_and_take_turns_with_another(desk, rent, tmp_path):
    rent()
    write_pack(desk / "mine", run=held_command(tmp_path))
    twins = [start(desk, "fab", *COLLECT) for _ in range(2)]
    for twin in twins:
        wait_for(lambda twin=twin: " the run " in twin.stdout.readline())
    wait_for(lambda: starts(tmp_path))
    other = start(desk, "fab", *COLLECT, "--label", "other")
    wait_for(lambda: "Waiting for the run" in other.stdout.readline())
    assert starts(tmp_path) == 1

    (tmp_path / "go").touch()
    for terminal in (*twins, other):
        finish(terminal)
    assert [(run.label, rates(run)) for run in records(desk)] == [("", [42]), ("other", [42])]


def test_replace_stops_the_run_that_has_the_card(desk, rent, tmp_path):
    rent()
    write_pack(desk / "mine", run=held_command(tmp_path))
    old = start(desk, "fab", *COLLECT)
    wait_for(lambda: starts(tmp_path))
    write_pack(desk / "mine", run="echo 7 widgets/s")
    fab(desk, *COLLECT, "--replace")
    assert "interrupted" in finish(old, 1)
    assert [(run.status, rates(run)) for run in records(desk)] == [("interrupted", []), ("complete", [7])]


def test_a_pod_that_restarts_leaves_a_partial_run_and_can_be_used_again(desk, rent, vast, tmp_path):
    rent("rtx3060")
    write_pack(desk / "mine", run=held_command(tmp_path))
    first = start(desk, "fab", *COLLECT)
    wait_for(lambda: starts(tmp_path))
    vast.restart(vast.ledger[0])
    assert "The run is partial: its pod restarted" in finish(first, 1)

    (tmp_path / "go").touch()
    output = fab(desk, *COLLECT)
    assert [(run.status, rates(run)) for run in records(desk)] == [("interrupted", []), ("complete", [42])]
    assert "Results that are not downloaded by then are lost" in output
    assert "Left idle, it ends itself at" in output


def test_a_pod_that_comes_back_as_a_stranger_is_not_trusted(desk, rent, runpod, tmp_path):
    rent("rtx4090")
    write_pack(desk / "mine", run=held_command(tmp_path))
    running = start(desk, "fab", *COLLECT)
    wait_for(lambda: starts(tmp_path))
    runpod.restart(runpod.ledger[0])
    output = finish(running, 2)
    assert "host key" in output
    assert "re-attaches" not in output
    assert all(run.status in ("running", "interrupted") for run in records(desk))


def test_a_full_disk_here_loses_nothing(desk, rent):
    rent()
    write_pack(desk / "mine", run='head -c 3000000 /dev/zero >"$GPUBENCH_OUT/big"; echo 42 widgets/s')
    output = fab(desk, *COLLECT, code=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000,) * 2))
    assert "holds the only copy" in output

    assert "Re-attached" in fab(desk, *COLLECT)
    assert next(desk.glob("results/local/*/files/**/big")).stat().st_size == 3_000_000
    assert len(records(desk)) == 1


def test_a_run_that_cannot_finish_before_the_deadline_is_refused(desk, rent):
    rental = rent(maxMinutes=10)
    write_pack(desk / "mine", top="minutes = 30")
    with pytest.raises(GpubenchError, match=r"needs about 30 min.*fab extend --stack local --minutes 22"):
        collect_here(desk, rental)
    assert not list(Path(rental.root).glob("jobs/*"))


def test_a_failed_build_is_downloaded_with_no_figure(desk, rent):
    rent()
    write_pack(desk / "mine", build="printf 'typo \\033]0;owned\\007 [bold]here\\n'; exit 3")
    output = fab(desk, *COLLECT, code=1)
    assert "typo" in output
    assert "\x1b" not in output
    assert [(run.status, rates(run)) for run in records(desk)] == [("failed", [])]


@pytest.mark.parametrize(
    "said",
    [
        "gpubench:" + json.dumps({"kind": "started", "stamp": "../../escape"}),
        "gpubench:" + json.dumps({"kind": "ended", "rc": 0}),
        "gpubench:" + json.dumps({"kind": "late", "seconds": 1e308}),
        "gpubench:{",
        "x" * 300_000,
    ],
    ids=range(5),
)
def test_nonsense_from_a_pod_is_an_error(desk, rent, said):
    rental = rent()
    write_pack(desk / "mine")
    write(Path(rental.root), {"said": said + "\n", "env.sh": "cat >/dev/null; cat said; exit"})
    with pytest.raises(GpubenchError, match=r"The pod "):
        collect_here(desk, rental)
    assert not (desk / "results").exists()


def test_without_a_pod_it_says_how_to_get_one(desk):
    assert "pulumi up -s rtx4090" in fab(desk, "collect", "--stack", "RTX 4090", code=2)
    assert rentals.live() == []
