import getpass
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpubench.errors import GpubenchError
from gpubench.infra.clouds.local import Local
from gpubench.infra.clouds.ssh import Box
from gpubench.infra.config.settings import Settings
from gpubench.infra.remote import ssh, ssh_settings
from gpubench.infra.rental import guard, listings, rentals, store
from gpubench.infra.rental.state import Attempt
from tests.bench.helpers import rates, records, write_pack
from tests.infra.support import STAMP, Stack, alter, bring_deadline, leave_run, on_pod, task
from tests.standins.fixtures import wait_for


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_destroy_downloads_what_nobody_collected_and_leaves_nothing(local):
    assert [local.up(), local.up()] == ["create", "none"]
    rental = local.rental
    leave_run(rental, "20270102T110000Z")
    leave_run(rental, finished=False)
    pids = [int(on_pod(rental, f"cat jobs/{STAMP}/pid")), rental.attempt.machine["sshd_pid"], guard.pid(local.lease)]
    local.destroy()
    assert sorted(path.parent.name for path in local.results.glob("*/run.json")) == ["20270102T110000Z", STAMP]
    assert f"Downloaded, unfinished: {local.results / STAMP}" in local.output
    assert f"Downloaded: {local.results / '20270102T110000Z'}" in local.output
    wait_for(lambda: not any(map(alive, pids)))
    assert not store.everything()
    with pytest.raises(rentals.NotUp, match="pulumi up -s local"):
        rentals.find("local")


def test_a_home_with_odd_characters(project, tmp_path, monkeypatch):
    odd = tmp_path / 'Zoë\'s 100% "home"'
    odd.mkdir()
    monkeypatch.setenv("HOME", str(odd))
    local = Stack(project, "local")
    try:
        local.up()
        assert subprocess.check_output(local.rental.ssh_command('echo "$HOME"'), text=True).strip() == str(odd)
        server = local.rental.attempt.machine["sshd_pid"]
    finally:
        local.destroy()
    wait_for(lambda: not alive(server))


@pytest.mark.parametrize("machine", [lambda pid: {}, lambda pid: {"sshd_pid": pid, "sshd_started": 1.0}])
def test_a_server_whose_start_was_not_recorded_is_still_ended(local, machine):
    local.up()
    lease = local.lease
    server = lease.current.machine["sshd_pid"]
    alter(lease, machine=machine(server))
    local.destroy()
    wait_for(lambda: not alive(server))


def test_another_host_key_is_refused_by_both_clients(local):
    local.up()
    lease = local.lease
    alter(lease, host_key=ssh.public_key(lease.folder, "impostor"))
    with pytest.raises(ssh.WrongHostKey, match="has changed"):
        local.rental.connect()
    assert (
        "Host key verification failed"
        in subprocess.run(local.rental.ssh_command("true"), capture_output=True, text=True).stderr
    )


def test_a_pod_that_hangs_is_still_ended_and_its_runs_are_kept(local, home):
    local.up()
    leave_run(local.rental)
    server = local.rental.attempt.machine["sshd_pid"]
    os.kill(server, signal.SIGSTOP)
    rentals.end_now("local", local.said.append, 0.5)
    local.destroy()
    assert "could not be downloaded" in local.output and "partial" not in local.output
    assert str(home / ".gpubench" / "rescued" / "local" / STAMP) in local.output
    assert (home / ".gpubench" / "rescued" / "local" / STAMP / "run.json").exists()
    wait_for(lambda: not alive(server))


def test_ending_a_pod_twice_at_once_keeps_its_run_once_and_whole(local, home):
    local.up()
    leave_run(local.rental)
    lease = local.rental.lease
    for number in range(300):
        (lease.folder / "pod" / "runs" / STAMP / f"{number}.txt").touch()
    cloud = Local(lease)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(cloud.terminate, [""] * 3))
    assert len(list((home / ".gpubench" / "rescued" / "local" / STAMP).glob("[0-9]*.txt"))) == 300
    assert sum("was kept" in note for note in lease.notes) == 1


def test_up_replaces_a_server_that_died(local):
    local.up()
    server = local.rental.attempt.machine["sshd_pid"]
    os.kill(server, signal.SIGKILL)
    wait_for(lambda: not alive(server))
    assert local.up() == "replace"
    assert on_pod(local.rental, "echo again") == "again\n"


def test_the_guard_ends_a_local_pod_after_a_last_copy(local):
    local.up()
    leave_run(local.rental, finished=False)
    lease = local.lease
    bring_deadline(lease, 0)
    wait_for(lambda: not guard.pid(lease))
    assert (local.results / STAMP / "log.txt").exists()
    with pytest.raises(rentals.NotUp, match=rf"(?s)its deadline has come.*{STAMP} is partial"):
        rentals.find("local")
    table = local.results.parent / "results.md"
    wait_for(table.exists)
    assert STAMP in table.read_text()


@pytest.fixture
def box(local, project, home):
    """A local pod plays the user's own box, known to their SSH settings as `mine`."""
    local.up()
    attempt = local.rental.attempt
    (home / ".ssh").mkdir()
    (home / ".ssh" / "config").write_text(
        f"Host mine\n HostName 127.0.0.1\n Port {attempt.address.port}\n User {getpass.getuser()}\n"
        f" IdentityFile {local.lease.folder / ssh.CLIENT_KEY}\n UserKnownHostsFile {home}/.ssh/known_hosts\n"
    )
    (home / ".ssh" / "known_hosts").write_text(f"[127.0.0.1]:{attempt.address.port} {attempt.host_key}\n")
    return Stack(project, "rx7900xtx")


def test_on_the_users_box_only_our_folder_and_jobs_are_removed(box, home):
    box.up(host="mine")
    rental = box.rental
    assert (rental.record()["card"]["name"], rental.record()["usd_per_hour"]) == ("rx7900xtx", 0)
    leave_run(rental)
    ours = subprocess.Popen(["sh", "-c", "sleep 600; :", rental.root], start_new_session=True)
    theirs = subprocess.Popen(["sleep", "600"], start_new_session=True)
    on_pod(rental, f"mkdir jobs/a jobs/b ../theirs && echo {ours.pid} >jobs/a/pid && echo {theirs.pid} >jobs/b/pid")
    box.destroy()
    assert (box.results / STAMP / "run.json").exists()
    assert [path.name for path in (home / ".gpubench-pod").iterdir()] == ["theirs"]
    assert ours.wait() < 0
    assert theirs.poll() is None


def test_a_box_that_is_slow_to_answer_is_not_given_up(box, monkeypatch):
    create = Box.create

    def after_a_listing(cloud, offer, spec):  # as the guard's first one may come
        listings.observe(cloud.lease, cloud)
        return create(cloud, offer, spec)

    monkeypatch.setattr(Box, "create", after_a_listing)
    box.up(host="mine")
    assert [attempt.ready for attempt in box.lease.attempts] == [True]


def test_a_box_that_is_switched_off_does_not_fail_destroy(box, local, home):
    box.up(host="mine")
    leave_run(box.rental)
    local.destroy()
    box.destroy()
    assert "was left as it is" in box.output
    assert list(home.glob(f".gpubench-pod/*/runs/{STAMP}/run.json"))


def test_a_box_must_be_a_known_host(box, local, home):
    known = home / ".ssh" / "known_hosts"
    known.write_text(f"{known.read_text().split()[0]} {ssh.public_key(local.lease.folder, 'impostor')}\n")
    with pytest.raises(GpubenchError, match="not the one in your known_hosts"):
        box.up(host="mine")
    known.unlink()
    with pytest.raises(GpubenchError, match="Log in to it once with ssh"):
        box.up(host="mine")
    box.destroy()
    assert not (home / ".gpubench-pod").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config", "Host *\n ConnectTimeout 5\n"),
        ("config", "Host *\n IdentityFile ~/.ssh/never-made\n"),
        ("config", "# \udce9\nMatch final all\n ServerAliveInterval 5\n"),
        ("known_hosts", "@cert-authority *.corp ssh-ed25519 AAAA\nold ssh-rsa A\nolder ssh-ed25519 AAAA\n# \udce9\n"),
    ],
    ids=["a timeout", "a key that is not there", "a Match and Latin-1", "lines that Paramiko cannot read"],
)
def test_ssh_settings_that_openssh_takes(box, home, name, text):
    path = home / ".ssh" / name
    path.write_text(text + path.read_text(), errors="surrogateescape")
    lease = store.Lease(tag="", stack="box", settings=Settings(cloud=("ssh",), host="mine"))
    with ssh.connect(
        lease.login(Attempt(key="", name="", cloud="ssh", key_id="", created=0, deadline=0))
    ) as connection:
        assert ssh.run(connection, "echo in").text == "in\n"


def test_included_settings_an_alias_and_a_jump_host_are_followed(box, home):
    config, known = home / ".ssh/config", home / ".ssh/known_hosts"
    direct = config.read_text()
    (home / ".ssh/my.conf").write_text(f"{direct} HostKeyAlias alias\n ProxyJump hop\n{direct.replace('mine', 'hop')}")
    config.write_text(f"Include {home}/.ssh/*.conf\n")
    known.write_text("alias " + known.read_text().partition(" ")[2])
    connection = ssh_settings.connection_to("mine", {})
    assert (connection.gateway.host, connection.gateway.port) == (connection.host, connection.port)
    assert list(connection.client.get_host_keys()) == [f"[127.0.0.1]:{connection.port}"]
    config.write_text("Nonsense yes\n")
    with pytest.raises(GpubenchError, match="Bad configuration option"):
        box.up(host="mine")


def test_collect_on_the_users_box(box, project):
    (project / "stacks" / f"Pulumi.{box.name}.yaml").write_text("config:\n  gpubench:host: mine\n")  # any device
    box.up()
    write_pack(project / "mine")
    assert "Downloaded and verified" in task("collect", "--stack", box.name, "--pack", "mine")
    [run] = records(project, box.name)
    assert (run.rental["cloud"], rates(run)) == ("ssh", [42])
