"""Builds and launches every variant of every built-in pack on the stand-in driver: `python -m tests.packs.walk hip`.

The packs choose their kernels and shapes as they would on that card. Nothing is computed, so no answer is checked.
It prints what was compiled, as JSON.
"""

import importlib
import json
import sys
from contextlib import suppress

from gpubench.harness import pack as api
from gpubench.harness.measure.queue import DeviceQueue
from gpubench.harness.spec.request import PACKS, SUITES, Request
from gpubench.harness.spec.settings import Settings


def contexts(device):
    requests = [Request(suite=each.stem) for each in sorted(SUITES.glob("*.toml"))]
    requests += [Request(pack=each.parent.name) for each in sorted(PACKS.glob("*/pack.toml"))]
    seen = set()
    for plan in (request.plan() for request in requests):
        for stage in plan.suite.stages:
            for pack, group in ((plan.packs[name], group) for name in stage.packs for group in stage.groups):
                if (pack.name, group) not in seen:
                    seen.add((pack.name, group))
                    settings = pack.settings(Settings(), stage.effort("quick"))
                    yield pack, api.Context(device, pack.folder, "quick", settings, group)


def walk(device):
    DeviceQueue(device)
    for pack, context in contexts(device):
        for case in pack.module().cases(context):
            with suppress(api.Skip):
                for variant in case.variants():
                    if isinstance(variant, api.Variant):
                        variant.reset()
                        variant.launch()


def compile_the_rest(device):
    """What only a library, a long transform or a user would ask for."""
    from gpubench.packs.mersenne import shapes, transform, vendor

    device.compile(vendor.SOURCE, vendor.DEFINES)
    for length in (3 << 20, 4 << 20, 18 << 20):
        for source, defines in transform.sources(shapes.choose(length, device.info)):
            device.compile(source, defines)
    device.compile(PACKS.parent / "examples/kernel/kernel.cu", {"THREADS": 256})


if __name__ == "__main__":
    api.expect = lambda *_, **__: None
    ((info, open_device),) = importlib.import_module(f"gpubench.harness.backends.{sys.argv[1]}").find()
    device = open_device(info)
    compile_the_rest(device)
    walk(device)
    for program in device._programs.values():
        program.wait()
    texts = [text for text, _ in device._programs]
    files = sorted(each for each in PACKS.rglob("*") if each.suffix in (".cu", ".cl", ".h"))
    unused = [str(each.relative_to(PACKS)) for each in files if not any(each.read_text() in text for text in texts)]
    print(json.dumps({"programs": len(texts), "unused": unused}))
