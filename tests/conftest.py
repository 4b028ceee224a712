"""What holds for every test: no real home folder, no account key, and no host but this one."""

import ipaddress
import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from tests.standins.fixtures import intake, runpod, standin, vast  # noqa: F401

CHECKOUT = Path(__file__).resolve().parent.parent
OUTSIDE_ENV = dict(os.environ)
USERS_OWN = ("RUNPOD_", "VAST_", "GPUBENCH_", "PULUMI_", "XDG_", "CUDA_ARCH", "SSH_AUTH_SOCK", "GIT_", "FORCE_COLOR")

_outside_hosts = []


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`; run by `make test-slow`")
    config.addinivalue_line("markers", "hip: needs AMD's compiler; run by `make test-hip`")
    scratch = Path(tempfile.mkdtemp(prefix="gpubench-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))

    # Bound but never listening: whatever is sent here is refused, and no other program can take the port.
    dead_end = socket.socket()
    dead_end.bind(("127.0.0.1", 0))
    config.add_cleanup(dead_end.close)
    nowhere = f"http://127.0.0.1:{dead_end.getsockname()[1]}"

    for name in [name for name in os.environ if name.startswith(USERS_OWN)]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or hundreds of children each compile their libraries
    os.environ.update(
        **home_env(scratch),
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        TMPDIR=str(scratch),  # a process that a test kills cannot clear up after itself
        RUNPOD_API_BASE_URL=nowhere,
        VAST_URL=nowhere,
        GPUBENCH_POD_PYTHON=sys.executable,  # so that no pod installs anything
        PULUMI_CONFIG_PASSPHRASE="",
        PULUMI_SKIP_UPDATE_CHECK="true",
        PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
    )
    # `make test` installs it there: the system's own may be too old for slangpy.
    if lavapipe := next(Path(sys.prefix).glob("lavapipe/share/vulkan/icd.d/*.json"), None):
        os.environ.setdefault("VK_ICD_FILENAMES", str(lavapipe))
    # The audit hook sees this process only; these stop a subprocess's HTTP.
    for name, value in [("http_proxy", nowhere), ("https_proxy", nowhere), ("no_proxy", "127.0.0.1,localhost,::1")]:
        os.environ[name] = os.environ[name.upper()] = value
    # xdist's workers inherit this, so that a kernel is compiled once a session.
    if not hasattr(config, "workerinput"):
        os.environ["POCL_CACHE_DIR"] = str(scratch / "pocl")
        os.environ["KF_RULE_CACHE_DIR"] = str(CHECKOUT / ".rules_cache")  # they take 3 s to compile
    sys.addaudithook(_refuse_outside_hosts)
    # `nohup` and a script's `&` leave these ignored, and the tests' children would inherit that.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores: many tests wait for a pod."""
    return (yield) + 1


def home_env(folder):
    """Pulumi takes `~` from the password file, so it has to be told."""
    return {"HOME": str(folder), "PULUMI_BACKEND_URL": f"file://{folder}/.gpubench/state?create_dir=true"}


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "", "localhost")


def _refuse_outside_hosts(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if not is_loopback(host):
        _outside_hosts.append(host)
        raise ConnectionRefusedError(f"tests may not reach {host}")


@pytest.fixture(autouse=True)
def _loopback_only():
    """Fails the test even where the product caught the refusal."""
    yield
    reached = _outside_hosts.copy()
    _outside_hosts.clear()
    assert not reached, f"the test tried to reach {reached}"


@pytest.fixture(autouse=True)
def _own_signals():
    """The harness ignores them as it finishes, and every later child of this process would inherit that."""
    before = {number: signal.getsignal(number) for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty HOME for each test. Fixtures of a wider scope are set up under the session's own."""
    folder = tmp_path_factory.mktemp("home")
    for name, value in home_env(folder).items():
        monkeypatch.setenv(name, value)
    return folder


@pytest.fixture(scope="session")
def checkout():
    return CHECKOUT


@pytest.fixture(scope="session")
def shared_data():
    folder = CHECKOUT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return folder


@pytest.fixture
def registry_env():
    """An environment for the subprocess of a slow test that installs packages: the user's proxy settings are back."""
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return env | {name: value for name, value in OUTSIDE_ENV.items() if name.lower().endswith("_proxy")}
