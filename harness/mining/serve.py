"""The `serve` stage: drive a real worker process, and hold its hashes to the host reference."""

import os
import subprocess
import time
from collections.abc import Iterator

from gpubench.harness.faults import Failure, Mismatch, OutOfMemory
from gpubench.harness.measure import background
from gpubench.harness.measure.recompile import SAMPLES, timed_row
from gpubench.harness.mining.worker import WRONG
from gpubench.harness.pack import Context, Miner
from gpubench.harness.record.schema import Measurement
from gpubench.harness.run.executor import python
from gpubench.harness.spec.request import Pack, Request

HEADER = bytes(range(32))
NONCE = (1 << 32) + 5
# An earlier run on this machine has compiled these same periods.
_NO_CACHES = {"CUDA_CACHE_DISABLE": "1", "POCL_KERNEL_CACHE": "0"}


def measure(pack: Pack, context: Context, device: int | None) -> Iterator[Measurement]:
    miner: Miner = pack.module().miner(context)
    heights = [period * miner.period_blocks for period in range(1 + SAMPLES if miner.can_prepare else 1)]
    pairs = tuple(f"{key}={value}" for key, value in context.settings.items() if key in pack.manifest.settings)
    request = Request(pack=str(pack.folder), backend=context.device.info.backend, device=device, set=pairs)
    background.finish(lambda: None)  # what the miner began to compile
    started = time.perf_counter()
    with subprocess.Popen(
        python("gpubench.harness", "worker", "--serve", *request.argv()),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | _NO_CACHES,
    ) as worker:

        def tell(line: str) -> None:
            print(line, file=worker.stdin, flush=True)

        def hear(reply: str) -> list[str]:
            assert worker.stdout
            words: list[str] = worker.stdout.readline().split()
            why = " ".join(words[2:]) if words[:1] == ["error"] else ""
            if why.startswith(OutOfMemory.OPENING):
                raise OutOfMemory(why)
            if why.startswith(WRONG):
                raise Mismatch(why)
            if words[:1] != [reply]:
                raise Failure(f"the worker said {' '.join(words)!r} where {reply!r} was due; see log.txt")
            return words

        ready = " ".join(hear("ready"))
        ready_ms = (time.perf_counter() - started) * 1e3
        context.log(ready)
        prepare_ms: list[float] = []
        wanted: dict[int, str] = {}
        for height in heights:
            tell(f"prepare {height}")
            # Meanwhile, since the first `prepare` builds the dataset and is no figure.
            wanted = wanted or {each: miner.reference(each, HEADER, NONCE).hex() for each in heights}
            prepare_ms.append(float(hear("prepared")[2]))
            tell(f"job 1 {height} {HEADER.hex()} {NONCE} 1 {'f' * 64}")
            if (got := hear("found")[3]) != wanted[height]:
                raise Mismatch(f"the worker at height {height}, nonce {NONCE}: got {got}, expected {wanted[height]}")
            hear("done")
            context.log(f"the worker hashed at height {height}")
    yield timed_row("ready", [ready_ms], {"note": ready})
    if prepare_ms[1:]:
        yield timed_row("prepare", prepare_ms[1:], {"note": "a new period, with the compilers' caches off"})
