"""The start script and its watchdog, running in the stand-ins' pods. No other layer is there to end them."""

import os
import shutil
import ssl
import subprocess
import time

import pytest

from gpubench.infra.clouds import boot
from gpubench.infra.clouds.vast import ON_POD
from tests.standins import RunPodStandIn, container
from tests.standins.fixtures import wait_for
from tests.standins.renting import client, key_pair, rent, ssh_command

STAMP = "20270102T120000Z"


def booted(standin, **changes):
    standin.pod_env["TICK_S"] = "0.2"
    rental = rent(standin, **changes)
    wait_for((rental.folder / "ready").exists)
    return rental


def count_ticks(pod):
    """The watchdog reads the deadline file once a tick, with this `grep`."""
    (pod.folder / "ticks").touch()
    pod.tool("grep", f'case "$*" in *deadline) echo >>{pod.folder}/ticks;; esac; exec {shutil.which("grep")} "$@"')


def survives(rental, ticks=3):
    def seen():
        return (rental.container.folder / "ticks").stat().st_size

    goal = seen() + ticks
    wait_for(lambda: rental.ended or seen() > goal)
    return rental.ended is None and not rental.touched


def move_deadline(rental, epoch):
    (rental.folder / "deadline").write_text(f"{int(epoch)}\n")


def go_idle(rental):
    # A tick that began before the test's last step would judge the old state by the new date.
    survives(rental, ticks=1)
    os.utime(rental.folder / "active", (1, 1))


def add_run(rental, files=(), **job):
    for name, text in job.items():
        (rental.folder / "jobs" / STAMP).mkdir(parents=True, exist_ok=True)
        (rental.folder / "jobs" / STAMP / name).write_text(text)
    run = rental.folder / "runs" / STAMP
    (run / "files").mkdir(parents=True)
    for name in files:
        (run / "files" / name).touch()
    (run / "log.txt").write_text("gate\n")
    (run / "run.json").write_text('{"format": 1}')
    return run


@pytest.fixture
def watched(runpod):
    runpod.prepare = count_ticks
    return runpod


@pytest.fixture
def job():
    """The pid of a process like a running job."""
    with subprocess.Popen(["sh", "-c", "read -r _", STAMP], stdin=subprocess.PIPE) as process:
        yield str(process.pid)


def test_the_command_fits_vasts_onstart():
    assert len(boot.command(ON_POD)) <= boot.MAX_COMMAND_CHARS


def test_a_pod_takes_our_login_and_holds_no_account_key(standin, tmp_path):
    key, public = key_pair(tmp_path)
    standin.pod_env["CUDA_HOME"] = "/opt/a b"
    rental = booted(standin, public_key=public)
    ssh = ssh_command(client(standin).get(rental.id).addresses[0], key)

    def login():
        return subprocess.run([*ssh, '. .gpubench-pod/*/env.sh; echo "$CUDA_HOME"'], capture_output=True).stdout

    assert wait_for(login) == b"/opt/a b\n"
    files = b"".join(path.read_bytes() for path in rental.container.folder.rglob("*") if path.is_file())
    assert standin.key.encode() not in files + repr(rental.request).encode()
    assert rental.key.encode() not in files


def test_the_deadline_ends_the_pod_and_not_before(standin):
    deadline = int(time.time()) + 2
    rental = rent(standin, deadline=deadline)
    wait_for(lambda: rental.ended)
    assert rental.ended_by == "pod"
    assert rental.ended >= deadline
    assert not rental.container.processes()


def test_the_watchdog_starts_on_a_host_whose_launcher_would_fail(vast):
    vast.flaws = ["launcher"]
    rental = rent(vast, deadline=time.time())
    assert wait_for(lambda: rental.ended_by) == "pod"


def test_the_watchdog_does_not_wait_for_apt(runpod):
    def no_python_and_apt_hangs(pod):
        pod.tool("python3", "exit 1")
        pod.tool("apt-get", "sleep 600")

    runpod.prepare = no_python_and_apt_hangs
    rental = rent(runpod, deadline=time.time() + 1)
    wait_for(lambda: rental.ended)
    assert not (rental.folder / "ready").exists()


def test_the_deadline_holds_when_the_pods_folder_cannot_be_made(runpod):
    runpod.prepare = lambda pod: (pod.home / ".gpubench-pod").touch()
    rental = rent(runpod, deadline=time.time() + 1, idle_s=600)
    assert wait_for(lambda: rental.ended_by) == "pod"


def test_a_failed_install_is_named_and_then_overcome(runpod):
    runpod.prepare = lambda pod: pod.tool("python3", "exit 1")
    runpod.pod_env["TICK_S"] = "0.1"
    rental = rent(runpod)
    failed = rental.folder / "failed"
    assert "installing Python" in wait_for(lambda: failed.exists() and failed.read_text())
    rental.container.tool("python3", "exit 0")
    wait_for((rental.folder / "ready").exists)
    assert not failed.exists()


def test_an_extension_survives_a_restart_and_a_damaged_file(vast):
    vast.prepare = count_ticks
    vast.clock = lambda: time.time() + offset_s
    offset_s = 0
    rental = booted(vast)
    move_deadline(rental, time.time() + 5000)
    offset_s = 4000  # past the first deadline
    vast.restart(rental)
    assert survives(rental)
    for damaged in ("", "17", "soon; touch pwned", "0" * 10):
        (rental.folder / "deadline").write_text(damaged)
        assert survives(rental, ticks=1)
    move_deadline(rental, vast.clock())
    assert wait_for(lambda: rental.ended_by) == "pod"


def test_traffic_counts_against_the_budget_across_a_restart_and_an_extension(vast):
    vast.prepare, now = count_ticks, time.time()
    rental = booted(vast, deadline=now + 3600, paid_until=now + 7200)
    gb_an_hour = rental.usd_per_hour / rental.request["host"]["inet_down_cost"]

    def move(hours):
        for _ in range(2):
            vast.move(rental, gb_up=hours * gb_an_hour / 4, gb_down=hours * gb_an_hour / 4)
            assert survives(rental, ticks=1)

    assert client(vast).get(rental.id).traffic_usd is None
    move(0.8)
    assert client(vast).get(rental.id).traffic_usd == pytest.approx(0.8 * rental.usd_per_hour)
    (rental.folder / "deadline").write_text(f"{now + 3600:.0f} {now + 9000:.0f}\n")
    vast.restart(rental)
    move(0.8)  # too much for the first budget
    vast.move(rental, gb_down=0.5 * gb_an_hour)
    assert wait_for(lambda: rental.ended_by) == "pod"
    assert "traffic has used up the budget" in rental.container.log()


def test_no_extension_passes_the_hard_limit(runpod):
    rental = booted(runpod)
    move_deadline(rental, time.time() + 9000)
    runpod.clock = lambda: time.time() + 7300
    runpod.restart(rental, wipe=False)
    assert wait_for(lambda: rental.ended_by) == "pod"


def test_a_restart_on_a_wiped_disk_does_not_restart_the_clock(runpod):
    rental = booted(runpod)
    runpod.clock = lambda: time.time() + 3700
    runpod.restart(rental)
    assert wait_for(lambda: rental.ended_by) == "pod"


def test_a_rerun_keeps_the_host_key_and_adds_the_login_once(runpod):
    rental = booted(runpod)
    host_key = wait_for(lambda: list(rental.folder.glob("host_key.pub")))[0]
    first = wait_for(host_key.read_text)
    wait_for((rental.container.home / ".ssh" / "authorized_keys").exists)
    (rental.folder / "ready").unlink()
    runpod.restart(rental, wipe=False)
    wait_for((rental.folder / "ready").exists)
    assert host_key.read_text() == first
    assert (rental.container.home / ".ssh" / "authorized_keys").read_text().count("ssh-ed25519") == 1


def test_a_host_whose_clock_is_ahead_does_not_end_early(watched):
    watched.clock = lambda: time.time() - 7200
    assert survives(booted(watched))


@pytest.mark.parametrize("fault", ["lie", "503"])
def test_it_asks_until_the_pod_is_gone(vast, fault):
    vast.fail("pod-delete", fault, times=2)
    rental = rent(vast, deadline=time.time())
    assert wait_for(lambda: rental.ended_by) == "pod"
    assert vast.count("pod-delete") == 3


def test_runpod_has_a_second_route(runpod):
    runpod.fail("pod-delete", "forbidden", times=None)
    rental = rent(runpod, deadline=time.time())
    wait_for(lambda: rental.ended)
    assert rental.touched == ["graphql"]


def test_a_pod_that_may_not_delete_itself_stops(standin):
    standin.graphql_retired = True
    standin.pod_env["TICK_S"] = "0.05"
    standin.fail("pod-delete", "forbidden", times=None)
    rental = rent(standin, deadline=time.time())
    wait_for(lambda: rental.stopped)
    assert rental.touched == ["stop"]
    assert standin.count("pod-delete") == {"runpod": 5, "vast": 15}[standin.name]


@pytest.mark.parametrize("trusted", [True, False])
def test_without_curl_it_speaks_verified_https_through_openssl(tmp_path, monkeypatch, trusted):
    if why := container.missing():
        pytest.skip(why)
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    new = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate, *subject]
    subprocess.run(new, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with RunPodStandIn(tls=tls) as runpod:
        for name, value in (runpod.env() | {"REQUESTS_CA_BUNDLE": str(certificate)}).items():
            monkeypatch.setenv(name, value)
        runpod.prepare = lambda pod: pod.tool("curl", "exit 127")
        runpod.pod_env |= {"SSL_CERT_FILE": str(certificate)} if trusted else {}
        runpod.fail("pod-delete", "forbidden", times=None)  # so that a request with a body has to get through
        rental = rent(runpod, deadline=time.time())
        wait_for(lambda: rental.ended or (not trusted and "DELETE" in rental.container.log()))
        assert rental.touched == (["graphql"] if trusted else [])
        assert trusted or not runpod.count("pod-delete")


def test_an_idle_pod_ends_only_when_every_result_is_home(watched):
    rental = booted(watched, idle_s=600)
    assert survives(rental)
    add_run(rental, rc="0")
    go_idle(rental)
    assert survives(rental)
    (rental.folder / "jobs" / STAMP / "home").touch()
    assert wait_for(lambda: rental.ended_by) == "pod"


def test_an_idle_time_of_zero_turns_the_rule_off(watched):
    rental = booted(watched, idle_s=0)
    go_idle(rental)
    assert survives(rental)


def test_a_running_job_is_use(watched, job):
    rental = booted(watched, idle_s=600)
    add_run(rental, pid=job)
    go_idle(rental)
    wait_for(lambda: (rental.folder / "active").stat().st_mtime > 1)
    assert survives(rental, ticks=1)


def test_an_open_login_is_use(watched, tmp_path):
    key, public = key_pair(tmp_path)
    rental = booted(watched, idle_s=600, public_key=public)
    ssh = ssh_command(client(watched).get(rental.id).addresses[0], key)
    wait_for(lambda: subprocess.run([*ssh, "true"], capture_output=True).returncode == 0)
    with subprocess.Popen([*ssh, "echo in; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as login:
        assert login.stdout.readline() == b"in\n"
        assert survives(rental, ticks=1)
        go_idle(rental)
        assert survives(rental)
        assert (rental.folder / "active").stat().st_mtime > 1
    wait_for(lambda: go_idle(rental) or rental.ended)


def test_uploads_follow_a_run_and_then_free_the_pod(watched, intake, job):
    intake.key = "k" * 300 + " '$(x)"  # longer than one variable may be
    rental = booted(watched, idle_s=600, upload_url=f"{intake.url}/in/", upload_key=intake.key)
    run, label = add_run(rental, pid=job), "/in/gpubench-test"
    wait_for(lambda: f"{label}/index.txt" in intake.files)
    assert intake.files[f"{label}/{STAMP}/log.txt"] == b"gate\n"

    intake.refusal = 301
    (run / "log.txt").write_text("gate\nRESULT\n")
    (rental.folder / "jobs" / STAMP / "rc").write_text("0")
    wait_for(lambda: intake.refused)
    go_idle(rental)
    assert survives(rental)
    assert not (rental.folder / "jobs" / STAMP / "uploaded").exists()

    intake.refusal = None
    wait_for(lambda: go_idle(rental) or rental.ended)
    assert intake.files == {
        f"{label}/{STAMP}/log.txt": b"gate\nRESULT\n",
        f"{label}/{STAMP}/run.json": b'{"format": 1}',
        f"{label}/{STAMP}/whole": b"1\n",
        f"{label}/index.txt": f"{STAMP}\n".encode(),
    }


@pytest.mark.parametrize(("files", "log_bytes"), [([".checkpoint"], 5), ([], (8 << 20) + 1)])
def test_an_upload_does_not_free_a_pod_whose_run_holds_more(watched, intake, job, files, log_bytes):
    rental = booted(watched, idle_s=600, upload_url=intake.url, upload_key=intake.key)
    run = add_run(rental, pid=job, files=files)
    os.truncate(run / "log.txt", log_bytes)
    (rental.folder / "jobs" / STAMP / "rc").write_text("0")
    wait_for((rental.folder / "jobs" / STAMP / "uploaded").exists)
    go_idle(rental)
    assert survives(rental)
    assert not any(path.endswith("whole") for path in intake.files)


def test_a_run_that_a_restart_cut_short_is_uploaded(runpod, intake):
    rental = booted(runpod, upload_url=intake.url, upload_key=intake.key)
    add_run(rental, pid=str(os.getpid()))  # alive, but no longer the job's
    wait_for((rental.folder / "jobs" / STAMP / "uploaded").exists)
    assert intake.files[f"/gpubench-test/{STAMP}/log.txt"] == b"gate\n"


def test_no_key_is_on_a_command_line(runpod, intake):
    def record_arguments(pod):
        pod.tool("curl", f'echo "$@" >>{pod.folder}/arguments; exec {shutil.which("curl")} "$@"')

    runpod.prepare = record_arguments
    rental = booted(runpod, upload_url=intake.url, upload_key=intake.key)
    add_run(rental, rc="0")
    wait_for((rental.folder / "jobs" / STAMP / "uploaded").exists)
    move_deadline(rental, time.time())
    wait_for(lambda: rental.ended)
    arguments = (rental.container.folder / "arguments").read_text()
    assert "DELETE" in arguments
    assert rental.key not in arguments
    assert intake.key not in arguments
