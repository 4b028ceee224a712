"""A loopback SSH server whose folder plays a pod's."""

import contextlib
import getpass
import os
import socket
import subprocess
import sys
import time

from gpubench.infra.clouds.base import Address
from gpubench.infra.config import tools
from gpubench.infra.remote import ssh
from gpubench.infra.remote.download import Source


@contextlib.contextmanager
def serving(folder):
    """Yields the Source. Its root does not exist yet."""
    host_key = ssh.public_key(folder, "host_key")
    ssh.public_key(folder)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": folder / "host_key",
        "AuthorizedKeysFile": folder / f"{ssh.CLIENT_KEY}.pub",
        "StrictModes": "no",
        "PidFile": "none",
        "LogLevel": "QUIET",
        "SetEnv": f"HOME={folder}",
    }
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    flags = [f"-o{name}={value}" for name, value in options.items()]
    with subprocess.Popen([os.path.realpath(tools.find("sshd")), "-De", "-f", "/dev/null", *flags]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            login = ssh.Login("s", folder, Address("127.0.0.1", port, getpass.getuser()), host_key)
            yield Source(login, str(folder / "pod"), sys.executable)
        finally:
            server.terminate()


def through(source, relay):
    address = source.login.address
    return source._replace(login=source.login._replace(address=Address(address.host, relay.port, address.user)))
