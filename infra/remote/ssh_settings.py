"""The user's own SSH settings, for the `ssh` cloud. OpenSSH reads them, since Paramiko knows only some forms."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import fabric
import paramiko
from paramiko.hostkeys import HostKeyEntry

from gpubench.infra.config.settings import parse_host
from gpubench.infra.config.tools import account_home

MAX_JUMPS = 8
_PASSED_ON = ("hostname", "user", "port", "identityfile", "proxyjump", "proxycommand")

Options = list[tuple[str, str]]


def command(host: str) -> list[str]:
    """OpenSSH's client for `user@name:port`. It takes `~` from the password file, where we follow HOME."""
    user, name, port = parse_host(host)
    flags = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
    own, account = Path.home() / ".ssh/config", account_home()
    if own.exists() and account and Path(account) != Path.home():
        flags += ["-F", str(own)]
    return ["ssh", *flags, "--", name]


def connection_to(host: str, limits: dict[str, float]) -> fabric.Connection:
    """Not yet open. It knows the host keys that OpenSSH would accept."""
    options, name = _resolved(host), parse_host(host)[1]
    settings = paramiko.SSHConfig.from_text(_blocks(name, options, MAX_JUMPS))
    config = fabric.Config({"run": {"in_stream": False}, "load_ssh_configs": False}, ssh_config=settings, lazy=True)
    connection = fabric.Connection(name, config=config, forward_agent=False, connect_kwargs=limits)
    address = connection.host if connection.port == 22 else f"[{connection.host}]:{connection.port}"
    for kind, key in (_known_hosts(options).lookup(dict(options).get("hostkeyalias", address)) or {}).items():
        connection.client.get_host_keys().add(address, kind, key)
    return connection


def _resolved(host: str) -> Options:
    program, *flags = command(host)
    done = subprocess.run([program, "-G", *flags], stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise paramiko.ConfigParseError(done.stderr.decode(errors="replace").strip())
    return re.findall(r"(?m)^(\w+) (.*)$", os.fsdecode(done.stdout))


def _blocks(name: str, options: Options, jumps_left: int) -> str:
    """Settings that Paramiko can read, for the host and for those on the way to it. It fails on a missing key file."""
    if jumps_left < 0:
        raise paramiko.ConfigParseError(f"the ProxyJump of {name} goes round in a circle")
    lines = [
        f"{key} {value}\n"
        for key, value in options
        if key in _PASSED_ON and (key != "identityfile" or Path(value).expanduser().is_file())
    ]
    hops = filter(None, dict(options).get("proxyjump", "").split(","))
    before = [_blocks(parse_host(hop)[1], _resolved(hop), jumps_left - 1) for hop in hops]
    return "".join([f"Host {name}\n", *lines, *before])


def _known_hosts(options: Options) -> paramiko.HostKeys:
    """Like OpenSSH, it passes over lines that it cannot read."""
    known = paramiko.HostKeys()
    files = " ".join(value for key, value in options if key in ("userknownhostsfile", "globalknownhostsfile"))
    for file in (Path(each).expanduser() for each in re.split(r" (?=[/~])", files)):
        for line in file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file.is_file() else []:
            with contextlib.suppress(Exception):  # its errors here share no other base
                if not line.lstrip().startswith("#") and (entry := HostKeyEntry.from_line(" ".join(line.split()))):
                    for host in entry.hostnames:
                        known.add(host, entry.key.get_name(), entry.key)
    return known
