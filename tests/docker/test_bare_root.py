"""A pod that starts with nothing: a minimal Debian root, in which the start script has to install all it needs."""

import json
import os
import shutil
import ssl
import subprocess

import pytest

from tests.standins.container import Container, adapted, free_port
from tests.standins.fixtures import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

ENTER = 'mount -t proc proc "$0/proc" && mount -r -t sysfs sysfs "$0/sys" && exec chroot "$0" "$@"'
NAMESPACES = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]


class Chroot(Container):
    """Its mounts and processes are in namespaces of their own, and end with it."""

    def __init__(self, folder, root, proxies):
        super().__init__(folder)
        self.root, self.home, self.proxies = root, root / "root", proxies

    def start(self, argv, env, own_sshd=False):
        self.port = self.port or free_port()
        config = f"ListenAddress 127.0.0.1:{self.port}\nForceCommand /etc/standin_login\n"
        (self.root / "etc/standin_sshd_config").write_text(config)
        login = f"case $SSH_ORIGINAL_COMMAND in *gpubench-admission*) {self.admission.read_text()} exit;; esac\n"
        script(self.root / "etc/standin_login", f'{login}exec bash -c "$SSH_ORIGINAL_COMMAND"')
        path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
        env = {**self.proxies, **env, "PATH": path}
        argv = adapted(argv, home="/root", sshd_config="/etc/standin_sshd_config", tick_s=2)
        self._spawn([*NAMESPACES, "sh", "-c", ENTER, self.root, *argv], env)


@pytest.fixture
def bare_root(tmp_path, registry_env):
    if os.geteuid() or not shutil.which("debootstrap") or subprocess.run([*NAMESPACES, "true"]).returncode:
        pytest.skip("needs root, debootstrap and the right to make namespaces")
    root = tmp_path / "root"
    # The stock image has certificates too. Debian's PoCL stands for a card's driver: its wheel rejects newer CPUs.
    include = "--include=ca-certificates,pocl-opencl-icd"
    subprocess.run(["debootstrap", "--variant=minbase", include, "bookworm", root], env=registry_env, check=True)
    # As in any container image, installing a server does not start it.
    script(root / "usr/sbin/policy-rc.d", "exit 101")
    # Its pip reaches the registry as this machine's does.
    shutil.copy(ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt", root / "etc/host.crt")
    proxy = registry_env.get("https_proxy") or registry_env.get("HTTPS_PROXY") or ""
    (root / "etc/pip.conf").write_text(f"[global]\ncert = /etc/host.crt\nproxy = {proxy}\n")
    yield root
    shutil.rmtree(root)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_collect_succeeds_on_a_pod_that_had_no_python_curl_or_sshd(
    bare_root, runpod, registry_env, tmp_path, monkeypatch
):
    assert not [path for name in ("python*", "curl", "sshd") for path in bare_root.glob(f"usr/*bin/{name}")]
    proxies = {name: value for name, value in registry_env.items() if name.lower().endswith("_proxy")}
    runpod.new_container = lambda folder: Chroot(folder, bare_root, proxies | {"no_proxy": "127.0.0.1"})
    monkeypatch.delenv("GPUBENCH_POD_PYTHON")
    project = tmp_path / "project"
    project.mkdir()

    def run(command):
        subprocess.run(command.split(), cwd=project, check=True)

    run("gpubench init .")
    run("pulumi config set cloud runpod -s rtx5090")
    run("pulumi config set bootMinutes 20 -s rtx5090")
    try:
        run("pulumi up --yes --skip-preview -s rtx5090")
        run("fab collect --stack rtx5090 --pack igneum-v1 --profile quick")
        [record] = [json.loads(path.read_text()) for path in project.glob("results/rtx5090/*/run.json")]
        assert record["status"] == "complete"
        assert any(row["stage"] != "gate" and row["status"] == "ok" for row in record["measurements"])

        # A restart, on a host whose runtime now brings NVIDIA's OpenCL library without its ICD file.
        [rental] = runpod.billing()
        icd = bare_root / "etc/OpenCL/vendors/nvidia.icd"
        assert not icd.exists()
        script(bare_root / "usr/local/sbin/ldconfig", "echo 'libnvidia-opencl.so.1 (libc6,x86-64)'")
        (rental.folder / "ready").unlink()
        runpod.restart(rental, wipe=False)
        wait_for((rental.folder / "ready").exists)
        assert icd.read_text() == "libnvidia-opencl.so.1\n"

        (rental.folder / "deadline").write_text(f"{int(rental.created)}\n")
        assert wait_for(lambda: rental.ended_by) == "pod"
    finally:
        run("pulumi destroy --yes --skip-preview -s rtx5090")
    assert not runpod.billing()
