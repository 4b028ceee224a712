"""Renting from a stand-in through the cloud's module alone, with no lifecycle around it."""

import subprocess

import msgspec

from gpubench.infra import clouds
from gpubench.infra.clouds.base import Need, PodSpec
from gpubench.infra.config.cards import find_card


def client(standin):
    return clouds.open_paid(standin.name)


def need(card="rtx5090", **changes):
    return Need(card=find_card(card), **changes)


def spec(standin, **changes):
    now = standin.clock()
    usual = PodSpec(
        need=need(),
        name="gpubench-test-0a1b2c3d",
        tag="0a1b2c3d",
        stack="test",
        public_key="ssh-ed25519 AAAA test\n",
        deadline=now + 3600,
        hard_limit=now + 7200,
        idle_s=0,
    )
    return msgspec.structs.replace(usual, **changes)


def rent(standin, **changes):
    """The ledger's line for a new pod."""
    cloud, wanted = client(standin), spec(standin, **changes)
    return standin.find(cloud.create(cloud.offers(wanted.need)[0], wanted).id)


def key_pair(folder):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    return folder / "key", (folder / "key.pub").read_text()


def ssh_command(address, key):
    options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "BatchMode=yes", "LogLevel=ERROR"]
    target = ["-p", str(address.port), f"{address.user}@{address.host}"]
    return ["ssh", "-F", "/dev/null", "-i", str(key), *(f"-o{option}" for option in options), *target]
