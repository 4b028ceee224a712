"""`worker --serve`: the line protocol of docs/stages.md, over the kernels that the benchmark times."""

import os
import re
import sys
import time
from collections.abc import Iterator
from typing import IO, NamedTuple

from gpubench.errors import GpubenchError
from gpubench.harness.backends import registry
from gpubench.harness.faults import DeviceError, Mismatch
from gpubench.harness.pack import Context, Miner
from gpubench.harness.spec.request import Plan, Request

MAX_LINE_BYTES = 4096
MAX_COUNT = 1 << 36
MAX_HEIGHT = (1 << 31) - 1
NONCES = 1 << 64
WRONG = "wrong answer:"

_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class HashJob(NamedTuple):
    id: str
    height: int
    header: bytes
    first: int
    nonces: int
    target: bytes


def _number(name: str, text: str, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,30}", text) or int(text) > most:
        raise GpubenchError(f"the {name} must be a decimal number from 0 to {most}")
    return int(text)


def _digest(name: str, text: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise GpubenchError(f"the {name} must be 64 hex digits")
    return bytes.fromhex(text)


def parse_job(words: list[str]) -> HashJob:
    if len(words) != 6 or not _ID.fullmatch(words[0]):
        raise GpubenchError("expected: job <id> <height> <header hex> <first nonce> <count> <target hex>")
    name, height, header, first, count, target = words
    job = HashJob(
        name,
        _number("height", height, MAX_HEIGHT),
        _digest("header", header),
        _number("first nonce", first, NONCES - 1),
        _number("count", count, MAX_COUNT),
        _digest("target", target),
    )
    if job.first + job.nonces > NONCES:
        raise GpubenchError("the range runs past the last 64-bit nonce")
    return job


def respond(miner: Miner, words: list[str]) -> Iterator[str]:
    command, *arguments = words
    started = time.perf_counter()
    try:
        if command.lower() == "prepare" and len(arguments) == 1:
            height = _number("height", arguments[0], MAX_HEIGHT)
            miner.prepare(height)
            yield f"prepared {height} {(time.perf_counter() - started) * 1e3:.1f}"
        elif command.lower() == "job":
            job = parse_job(arguments)
            miner.prepare(job.height)
            started = time.perf_counter()
            for nonce, digest in miner.search(job.header, job.first, job.nonces, job.target) if job.nonces else ():
                yield f"found {job.id} {nonce} {digest.hex()}"
            yield f"done {job.id} {job.nonces} {(time.perf_counter() - started) * 1e3:.1f}"
        else:
            raise GpubenchError("expected: prepare <height>, job ... or quit")
    except GpubenchError as error:
        why = f"{WRONG} {error}" if isinstance(error, Mismatch) else str(error)
        named = command.lower() == "job" and arguments and _ID.fullmatch(arguments[0])
        yield f"error {arguments[0] if named else 0} {' '.join(why.split())}"
        if isinstance(error, DeviceError | Mismatch):
            raise  # nothing that this device says next can be trusted


def serve(miner: Miner, source: IO[bytes], out: IO[str]) -> None:
    while line := source.readline(MAX_LINE_BYTES + 1):
        if len(line) > MAX_LINE_BYTES:
            print(f"error 0 a line may have {MAX_LINE_BYTES} bytes at most", file=out, flush=True)
            while line and not line.endswith(b"\n"):
                line = source.readline(1 << 16)
            continue
        words = line.decode("utf-8-sig", errors="replace").split()
        if [word.lower() for word in words] == ["quit"]:
            return
        for reply in respond(miner, words) if words else ():
            print(reply, file=out, flush=True)


def main(request: Request, plan: Plan) -> int:
    (pack,) = plan.packs.values()
    if pack.manifest.command or not hasattr(pack.module(), "miner"):
        raise GpubenchError(f"The pack {pack.name} has no worker: its module defines no `miner`.")
    # Whatever a driver or a pack prints must not land in the protocol.
    out = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    device = registry.choose(request.backend, request.device).first.device
    context = Context(
        device, pack.folder, settings=pack.settings(plan.settings), log=lambda text: print(text, file=sys.stderr)
    )
    miner: Miner = pack.module().miner(context)
    name = "_".join(device.info.name.split())
    print(f"ready {device.info.backend} {name} prepare {int(miner.can_prepare)}", file=out, flush=True)
    try:
        serve(miner, sys.stdin.buffer, out)
    except (DeviceError, Mismatch) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
