"""SSH to a pod: the lease's own key, a pinned host key, and commands bounded in time and size."""

from __future__ import annotations

import contextlib
import io
import logging
import shlex
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.infra.clouds.base import Address

if TYPE_CHECKING:
    from fabric import Connection
    from paramiko import Channel, PKey, SSHClient, Transport

CONNECT_S = 10.0
MAX_REPLY_BYTES = 1 << 20
CLIENT_KEY = "id_ed25519"

# Whatever a login script prints comes before this line.
_START = b"gpubench-output-follows\n"


class Unreachable(GpubenchError):
    """The connection could not be made, or broke. A new one may work."""


class WrongHostKey(GpubenchError):
    """What answered is not the pod that was pinned."""


class Login(NamedTuple):
    """How to reach one pod."""

    stack: str
    folder: Path  # holds its keys
    address: Address | None
    host_key: str | None = None  # None accepts any: that is the first contact
    own_host: str | None = None  # the user's own machine, reached by their SSH settings instead


class Reply(NamedTuple):
    code: int
    text: str  # standard output and error, as the pod sent them: not yet fit for a terminal


def public_key(folder: Path, name: str = CLIENT_KEY) -> str:
    """The public half of one of the folder's keys, which is made on first use."""
    private, public = folder / name, folder / f"{name}.pub"
    if not public.exists() or not public.stat().st_size:
        from cryptography.hazmat.primitives import serialization as form
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key = Ed25519PrivateKey.generate()
        secret = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption())
        write_whole(private, secret, mode=0o600, durable=True)
        write_whole(
            public, key.public_key().public_bytes(form.Encoding.OpenSSH, form.PublicFormat.OpenSSH), durable=True
        )
    return public.read_text()


def connect(login: Login) -> Connection:
    """An open connection."""
    import fabric
    import paramiko

    # Paramiko's thread logs a traceback for every refused or broken connection.
    logging.getLogger("paramiko").setLevel(logging.CRITICAL)
    limits = {"banner_timeout": CONNECT_S, "auth_timeout": CONNECT_S}
    try:
        if login.own_host:
            from gpubench.infra.remote.ssh_settings import connection_to

            connection = connection_to(login.own_host, limits)
        else:
            target = login.address
            if not target:
                raise Unreachable(f"The pod of {login.stack} has no address yet.")
            key = paramiko.Ed25519Key(filename=str(login.folder / CLIENT_KEY))
            # A stranger's machine is offered none of the user's keys, agent or SSH settings.
            config = fabric.Config({"run": {"in_stream": False}}, ssh_config=paramiko.SSHConfig(), lazy=True)
            how = {"pkey": key, "look_for_keys": False, "allow_agent": False, **limits}
            connection = fabric.Connection(target.host, target.user, target.port, config, connect_kwargs=how)
        # Not among `limits`: Fabric refuses a timeout there beside a ConnectTimeout of the user's.
        connection.connect_timeout = CONNECT_S
        connection.connect_kwargs["transport_factory"] = _transport
        connection.client.set_missing_host_key_policy(_Pin(login))
        try:
            connection.open()
        except BaseException:
            connection.client.close()
            raise
    except paramiko.BadHostKeyException:
        raise WrongHostKey(f"The host key of {login.own_host} is not the one in your known_hosts.") from None
    except (paramiko.SSHException, OSError, EOFError, ValueError) as error:  # the last for a malformed key
        raise Unreachable(f"Cannot log in to the pod of {login.stack}: {error or 'it hung up'}") from None
    connection.transport.set_keepalive(15)
    return connection


def _transport(*arguments: Any, **options: Any) -> Transport:
    """With AES-GCM first, which costs a download half the CPU time of Paramiko's own first choice."""
    import paramiko

    transport = paramiko.Transport(*arguments, **options)
    if isinstance(transport.sock, socket.socket):
        with contextlib.suppress(OSError):  # Nagle's delay would add a round trip to the login and to every command
            transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    security = transport.get_security_options()
    security.ciphers = sorted(security.ciphers, key=lambda name: "gcm" not in name)
    return transport


def host_key(connection: Connection) -> str:
    return _spelt(connection.transport.get_remote_server_key())


def run(connection: Connection, script: str, stdin: bytes = b"", seconds: float = 30.0) -> Reply:
    """Run a POSIX shell script in one round trip, without the polling of Fabric's own `run`."""
    with started(connection, script, stdin, seconds) as (output, channel):
        data = output.read(MAX_REPLY_BYTES + 1)
        if len(data) > MAX_REPLY_BYTES:
            raise GpubenchError(f"The pod answered with more than the limit of {MAX_REPLY_BYTES >> 20} MiB.")
        if (code := channel.recv_exit_status()) < 0:
            raise EOFError
    return Reply(code, data.decode(errors="replace"))


@contextlib.contextmanager
def started(
    connection: Connection, script: str, stdin: bytes | Iterable[bytes], seconds: float
) -> Iterator[tuple[io.BufferedIOBase, Channel]]:
    """A script's output as a stream. After `seconds` the connection is cut, however busy the pod keeps it."""
    import paramiko

    cut_at = time.monotonic() + seconds
    timer = threading.Timer(seconds, connection.transport.close)
    timer.daemon = True
    timer.start()
    try:
        with connection.transport.open_session(timeout=CONNECT_S) as channel:
            channel.set_combine_stderr(True)  # unread errors would pile up in memory
            # The login shell may be any shell.
            execute(channel, shlex.join(["sh", "-c", f"echo {_START.decode()}{script}"]))
            for block in [stdin] if isinstance(stdin, bytes) else stdin:
                channel.sendall(block)
            channel.shutdown_write()
            output = io.BufferedReader(_Received(channel), 1 << 16)
            for _ in range(1000):
                if not (line := output.readline(1000)) or line.endswith(_START):
                    break
            if not line.endswith(_START):
                raise EOFError
            yield output, channel
    except (paramiko.SSHException, EOFError, OSError) as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # this machine's own trouble, such as a full disk
        late = time.monotonic() >= cut_at
        raise Unreachable(f"The pod took more than {seconds:.0f} s." if late else "The connection broke.") from None
    finally:
        timer.cancel()


def execute(channel: Channel, command: str) -> None:
    """Paramiko's `exec_command` waits a round trip for the server's consent, before which no input may be sent."""
    import paramiko

    request = paramiko.Message()
    request.add_byte(paramiko.common.cMSG_CHANNEL_REQUEST)
    request.add_int(channel.remote_chanid)
    request.add_string("exec")
    request.add_boolean(True)  # at a refusal, Paramiko closes the channel
    request.add_string(command)
    channel.transport._send_user_message(request)


def command_line(login: Login) -> list[str]:
    """OpenSSH's own client, up to the remote command, under the same rules as `connect`."""
    if login.own_host:
        from gpubench.infra.remote.ssh_settings import command

        return command(login.own_host)
    if not login.address or not login.host_key:
        raise Unreachable(f"The pod of {login.stack} has not been reached yet.")
    known = login.folder / "known_hosts"
    known.write_text(f"{login.folder.name} {login.host_key}\n")
    options = {
        "HostKeyAlias": login.folder.name,
        "UserKnownHostsFile": config_path(known),
        "GlobalKnownHostsFile": "/dev/null",
        "StrictHostKeyChecking": "yes",
        "IdentityFile": config_path(login.folder / CLIENT_KEY),
        "IdentitiesOnly": "yes",
        "IdentityAgent": "none",
        "BatchMode": "yes",
        "ConnectTimeout": f"{CONNECT_S:.0f}",
        "ServerAliveInterval": "15",
    }
    address = login.address
    flags = [f"-o{name}={value}" for name, value in options.items()]
    return ["ssh", "-F", "/dev/null", *flags, "-l", address.user, "-p", str(address.port), "--", address.host]


def config_word(text: object) -> str:
    """One word of an OpenSSH configuration."""
    return '"' + str(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


def config_path(path: Path) -> str:
    """The same, for the options in which `%` starts a token."""
    return config_word(path).replace("%", "%%")


def _spelt(key: PKey) -> str:
    return f"{key.get_name()} {key.get_base64()}"


class _Pin:
    """Paramiko asks this about every host key that it was not given, before it authenticates."""

    def __init__(self, login: Login) -> None:
        self.login = login

    def missing_host_key(self, client: SSHClient, hostname: str, key: PKey) -> None:
        stack = self.login.stack
        if self.login.own_host:
            raise WrongHostKey(f"{hostname} is not in your known_hosts. Log in to it once with ssh, then try again.")
        if self.login.host_key not in (None, _spelt(key)):
            raise WrongHostKey(
                f"The host key of {stack}'s pod has changed: it was reset, or another machine has its address. "
                f"Nothing was sent to it. `pulumi destroy -s {stack}` ends it."
            )


class _Received(io.RawIOBase):
    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.channel.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)
