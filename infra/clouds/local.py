"""`local`: the pod is a private SSH server on this machine's loopback."""

import contextlib
import os
import pwd
import re
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
from msgspec.structs import replace

from gpubench import processes
from gpubench.infra.clouds.base import Address, CloudError, Machine, Offer, Pod, PodSpec
from gpubench.infra.clouds.free import Free
from gpubench.infra.config import tools
from gpubench.infra.remote import ssh
from gpubench.infra.rental import events as on
from gpubench.infra.rental import locks
from gpubench.masking import is_credential

HOST_KEY = "host_key"
# A pod gets what its compilers and drivers need, and so no account key.
_INHERITED = re.compile(
    r"HOME|PATH|LANG|LC_\w+|TMPDIR|XDG_CACHE_HOME|(DY)?LD_\w*LIBRARY_PATH|SSL_CERT_\w+|(?i:(https?|no)_proxy)"
    r"|(CUDA|OCL|OPENCL|PYOPENCL|POCL|ROCM|ROCR|HIP|HSA|VK|PIP|UV|HF_HUB)_\w+|HF_HOME|NVIDIA_(VISIBLE_DEVICES|DRIVER_CAPABILITIES)"
)
_MARK = "GPUBENCH_POD"


class Local(Free):
    name = "local"

    def create(self, offer: Offer, spec: PodSpec) -> Pod:
        folder = self.lease.folder
        try:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
            host_key = ssh.public_key(self.lease.folder, HOST_KEY)
            (folder / "pod").mkdir(exist_ok=True)
            (folder / "pod" / "ready").touch()
            (folder / "sshd_config").write_text(self._config(port), encoding="utf-8")
            command = [os.path.realpath(tools.find("sshd")), "-D", "-e", "-f", str(folder / "sshd_config")]
            _prepare_for_root(command)
            self.marker.write_text(spec.name)
            with (folder / "sshd.log").open("wb") as log:
                server = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={}, cwd="/", start_new_session=True
                )
        except OSError as error:
            raise CloudError(f"Cannot start an SSH server on this machine: {error}") from None
        address = Address("127.0.0.1", port, pwd.getpwuid(os.getuid()).pw_name)
        machine: Machine = {"sshd_pid": server.pid, "sshd_started": psutil.Process(server.pid).create_time()}
        pod = replace(self.pod(spec.name, address), machine=machine)
        pinned = on.LoggedIn(self.lease.now(), address, host_key, "", ready=False)
        self.lease.apply(self.attempt(), pinned, on.Described(pod))
        return pod

    def describe(self, name: str) -> Pod | None:
        return self.pod(name, self.attempt().address if self._servers() else None)

    def logs(self, pod_id: str) -> str:
        with contextlib.suppress(OSError):
            return (self.lease.folder / "sshd.log").read_text(errors="replace")[-2000:]
        return ""

    def terminate(self, pod_id: str) -> None:
        processes.kill_trees(lambda: [*self._servers(), *processes.marked(_MARK, self.lease.tag)])
        folder = self.lease.folder / "pod"
        # The client, the provider and the guard may all be here, and one must not delete what another is keeping.
        with contextlib.ExitStack() as turn:
            with contextlib.suppress(OSError):  # a full disk must not keep a pod from ending
                turn.enter_context(locks.held(self.lease.folder / "terminate.lock", wait_s=60))
            if not self.attempt().drained:
                self._keep_uncopied(folder)
            shutil.rmtree(folder, ignore_errors=True)
        self.marker.unlink(missing_ok=True)

    def _keep_uncopied(self, folder: Path) -> None:
        """By hard links, which take no room, and keep what a run's own links lead to."""
        for run in folder.glob("runs/*"):
            if not self.lease.runs.get(run.name):
                kept = self.lease.rescued / run.name
                shutil.rmtree(kept, ignore_errors=True)
                with contextlib.suppress(OSError):
                    shutil.copytree(run, kept, copy_function=_link, ignore_dangling_symlinks=True)
                    if (folder / "jobs" / run.name / "rc").exists():
                        self.lease.set(runs=self.lease.runs | {run.name: True})
                self.lease.note(f"The run {run.name} could not be downloaded, and was kept in {kept}.")

    def _servers(self) -> list[psutil.Process]:
        """sshd rewrites its command line and environment, so it is known by its start or by the log that it holds."""
        facts, log = self.attempt().machine, str((self.lease.folder / "sshd.log").resolve())
        found = []
        for pid in [int(facts["sshd_pid"])] if "sshd_pid" in facts else psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE and (
                    process.create_time() == facts.get("sshd_started")  # which moves when the clock is set
                    or (process.name().startswith("sshd") and any(file.path == log for file in process.open_files()))
                ):
                    found.append(process)
        return found

    def _config(self, port: int) -> str:
        folder = self.lease.folder
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name) and value.isprintable()}
        # This file is stored, so an index's password must come by --secret. Nothing works without a proxy's.
        env = {name: value for name, value in env.items() if "proxy" in name.lower() or not is_credential(name, value)}
        env[_MARK] = self.lease.tag
        lines = [
            f"ListenAddress 127.0.0.1:{port}",
            f"HostKey {ssh.config_word(folder / HOST_KEY)}",
            f"AuthorizedKeysFile {ssh.config_path(folder / f'{ssh.CLIENT_KEY}.pub')}",
            "AuthenticationMethods publickey",
            "DisableForwarding yes",
            "PermitUserRC no",
            "StrictModes no",  # it would refuse a HOME under /tmp
            "PidFile none",
            "LogLevel ERROR",
            "Subsystem sftp internal-sftp",
            "SetEnv " + " ".join(ssh.config_word(f"{name}={value}") for name, value in env.items()),
        ]
        return "\n".join(lines) + "\n"


def _link(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # it is on another disk
        shutil.copy2(source, target)


def _prepare_for_root(command: list[str]) -> None:
    """Run by root, sshd insists on an empty folder whose name depends on its build."""
    if os.getuid() == 0:
        complaint = subprocess.run([*command, "-t"], capture_output=True, text=True).stderr
        if missing := re.search(r"Missing privilege separation directory: (\S+)", complaint):
            Path(missing[1]).mkdir(mode=0o755, parents=True, exist_ok=True)
