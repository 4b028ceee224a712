"""A pod's container: real processes in a private home folder, with a real sshd on a loopback port."""

import base64
import contextlib
import gzip
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from gpubench.files import write_whole

SYSTEM_PATH = "/usr/sbin:/sbin"
SFTP_SERVERS = ("/usr/lib/openssh/sftp-server", "/usr/libexec/openssh/sftp-server", "/usr/lib/ssh/sftp-server")
# Ends its process group when the stand-in's end of the pipe closes, however the stand-in ended.
INIT = '"$@" </dev/null & read -r _; kill -9 0'


def find_sshd():
    return shutil.which("sshd", path=f"{os.environ['PATH']}:{SYSTEM_PATH}")


def missing():
    """Why real pods cannot run here, if they cannot."""
    if sys.platform != "linux":
        return "a pod's start script needs Linux"
    return None if find_sshd() and shutil.which("curl") else "a stand-in pod needs sshd and curl"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def adapted(argv, home, sshd_config, tick_s):
    """The start command, made to keep out of root's own home and port 22. It refuses a script that it does not know."""
    *start, command = argv
    [packed] = re.findall(r"echo (\S+)\|base64", command)
    script = gzip.decompress(base64.b64decode(packed)).decode()
    # The first release's script read these three from its environment.
    script = re.sub(r"\"?\$\{GPUBENCH_(?:HOME|SSHD_CONFIG|TICK_S):-([^}]+)}\"?", r"\1", script)
    for prefix, real, ours in (("HOME=", "~root", home), ("-Def ", "/dev/null", sshd_config), ("\ntick=", "2", tick_s)):
        assert script.count(prefix + real) == 1, prefix
        script = script.replace(prefix + real, prefix + shlex.quote(str(ours)))
    return [*start, command.replace(packed, base64.b64encode(gzip.compress(script.encode())).decode())]


class Container:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.tools = self.folder / "bin"  # first on the container's PATH
        self.admission = self.folder / "admission.sh"  # answers in place of the check, which would find no GPU here
        self.card_env = {}
        self.port = None
        self._mark = uuid.uuid4().hex  # in the environment of all that it starts, detached jobs included
        self._inits = []
        self.home.mkdir(parents=True)
        self.tools.mkdir()
        # The start script must neither install anything on this machine nor find its GPU driver.
        self.tool("apt-get", "exit 100")
        self.tool("dpkg", "exit 0")
        self.tool("ldconfig", "exit 0")
        # Nor may it count this machine's traffic as its own.
        counters = shlex.quote(str(self.folder / "net"))
        self.tool("tail", f'[ "$2" = /proc/net/dev ] && set -- "$1" {counters}; exec {shutil.which("tail")} "$@"')

    def count_traffic(self, received, sent):
        self._bytes = self._bytes[0] + received, self._bytes[1] + sent
        rows = [("lo", 10**12, 10**12), ("eth0", *self._bytes)]
        lines = [f"{name:>6}:{down} 1 0 0 0 0 0 0 {up} 1 0 0 0 0 0 0\n" for name, down, up in rows]
        write_whole(self.folder / "net", "Inter-|   Receive |  Transmit\n face |bytes |bytes\n" + "".join(lines))

    def tool(self, name, script):
        (self.tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.tools / name).chmod(0o755)

    def start(self, argv, env, own_sshd=False):
        """Run the pod's command. With `own_sshd`, the cloud serves SSH, as Vast.ai does."""
        self.port = self.port or free_port()
        self._bytes = 0, 0
        self.count_traffic(0, 0)
        config = self._configure_sshd()
        argv = adapted(argv, home=self.home, sshd_config=config, tick_s=env.get("TICK_S", 2))
        env = {**self._session_env(), **env}
        if own_sshd:
            host_key = self.home / ".host_key"
            if not host_key.exists():
                subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", host_key], check=True)
            with contextlib.suppress(OSError):
                os.makedirs("/run/sshd", exist_ok=True)
            options = [f"AuthorizedKeysFile={self.home}/.ssh/authorized_keys", "StrictModes=no", "PidFile=none"]
            options += ["AuthenticationMethods=publickey", "LogLevel=ERROR", "Subsystem=sftp internal-sftp"]
            self._spawn([find_sshd(), "-Def", config, "-h", host_key, *(f"-o{each}" for each in options)], env)
        self._spawn(argv, env)

    def authorize(self, public_key):
        (self.home / ".ssh").mkdir(exist_ok=True)
        with (self.home / ".ssh" / "authorized_keys").open("a") as file:
            file.write(f"{public_key}\n")

    def log(self):
        path = self.folder / "container.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def processes(self):
        """sshd overwrites its environment, so it is found by descent; a detached job, by the mark."""
        found = set()
        for init in self._inits:
            with contextlib.suppress(psutil.Error):
                found |= {psutil.Process(init.pid), *psutil.Process(init.pid).children(recursive=True)}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("STANDIN_CONTAINER") == self._mark:
                    found.add(process)
        return found

    def stop(self):
        while alive := self.processes():
            # A real container dies all at once: no process lives to see another's death and record it.
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            for init in self._inits:
                with contextlib.suppress(OSError):
                    os.killpg(init.pid, 9)
                init.stdin.close()
                init.wait()
            self._inits = []

    def wipe(self):
        """The disk is lost and the public port changes."""
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir(exist_ok=True)
        self.port = None

    def _session_env(self):
        path = [self.tools, Path(sys.executable).parent, *os.environ["PATH"].split(":")]
        # What the tests' own Python needs to find its OpenCL device, and their fence around the network.
        kept = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("POCL_", "OCL_", "OPENBLAS_", "TMPDIR")) or name.lower().endswith("_proxy")
        }
        kept |= self.card_env
        return {**kept, "HOME": str(self.home), "PATH": ":".join(map(str, path)), "STANDIN_CONTAINER": self._mark}

    def _configure_sshd(self):
        """Logins start in the pod's home rather than the user's, and without the cloud's variables."""
        beside_sshd = Path(find_sshd()).resolve().parent.parent / "libexec" / "sftp-server"
        sftp = next(path for path in map(str, (beside_sshd, *SFTP_SERVERS)) if os.path.exists(path))
        self.tool(
            "login",
            'cd "$HOME" || exit\n'
            f"case $SSH_ORIGINAL_COMMAND in *gpubench-admission*) exec sh {shlex.quote(str(self.admission))};; esac\n"
            f'case $SSH_ORIGINAL_COMMAND in internal-sftp*) exec {shlex.quote(sftp)};; "") exec bash;; esac\n'
            'exec bash -c "$SSH_ORIGINAL_COMMAND"',
        )
        variables = " ".join(f'"{name}={value}"' for name, value in self._session_env().items())
        config = self.folder / "sshd_config"
        lines = [f"ListenAddress 127.0.0.1:{self.port}", f"SetEnv {variables}", "PermitUserRC no"]
        config.write_text("\n".join([*lines, f"ForceCommand exec {shlex.quote(str(self.tools / 'login'))}", ""]))
        return config

    def _spawn(self, argv, env):
        with (self.folder / "container.log").open("a") as log:
            init = subprocess.Popen(
                ["sh", "-c", INIT, "init", *argv],
                env=env,
                cwd=self.home,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._inits.append(init)
