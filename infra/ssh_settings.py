"""The user's own SSH settings, for the `ssh` cloud. Paramiko reads less of them than OpenSSH does."""

import contextlib
import glob
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import fabric
import paramiko
from paramiko.hostkeys import HostKeyEntry

from gpubench.infra.settings import parse_host

MAX_INCLUDE_DEPTH = 16  # OpenSSH's


def connection_to(host: str, limits: dict[str, float]) -> fabric.Connection:
    """Not yet open. Like OpenSSH, it passes over missing key files and known hosts that it cannot read."""
    user, name, port = parse_host(host)
    settings = paramiko.SSHConfig()
    for file in (Path.home() / ".ssh/config", Path("/etc/ssh/ssh_config")):
        settings.parse(_flattened(file, file.parent))
    options = {"run": {"in_stream": False}, "load_ssh_configs": False}
    config = fabric.Config(options, ssh_config=settings, lazy=True)
    connection = fabric.Connection(name, user, port, config, forward_agent=False, connect_kwargs=limits)
    files = shlex.split(connection.ssh_config.get("userknownhostsfile", "~/.ssh/known_hosts"))
    for file in (Path(each).expanduser() for each in ["/etc/ssh/ssh_known_hosts", *files]):
        for line in _lines(file):
            with contextlib.suppress(Exception):  # its errors here share no other base
                if not line.lstrip().startswith("#") and (entry := HostKeyEntry.from_line(" ".join(line.split()))):
                    for known in entry.hostnames:
                        connection.client.get_host_keys().add(known, entry.key.get_name(), entry.key)
    keys = connection.connect_kwargs.get("key_filename", [])
    connection.connect_kwargs["key_filename"] = [key for key in keys if Path(key).is_file()]
    return connection


def _lines(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file.is_file() else []


def _flattened(file: Path, base: Path, block: str = "Host *", depth: int = 0) -> Iterator[str]:
    """The file's lines, with those of each `Include` in its place."""
    for line in _lines(file):
        if include := re.match(r"(?i)\s*include[\s=]+(.*)", line):
            if depth == MAX_INCLUDE_DEPTH:
                raise paramiko.ConfigParseError(f"the Include lines of {file} go round in a circle")
            for pattern in shlex.split(include[1], comments=True):
                for found in sorted(glob.glob(str(Path(glob.escape(str(base)), Path(pattern).expanduser())))):
                    yield from _flattened(Path(found), base, block, depth + 1)
                    yield block  # a block that the other file opened ends with that file
        else:
            block = line if re.match(r"(?i)\s*(host|match)[\s=]", line) else block
            yield line
