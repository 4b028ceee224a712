"""A small real pack whose second case goes wrong on request."""

import os
import time
from functools import partial

import numpy as np

from gpubench.harness.pack import Absent, Case, Unit, Variant, expect, ratio


def validate(settings):
    settings.integer("count", 1, 1, 1 << 30)


def variants(context, count, fault):
    device = context.device
    source = [context.folder / "toy.cl", "syntax error" if fault == "compile" else ""]
    kernel = device.compile(source).kernel("square")
    out = device.alloc(1 << 60 if fault == "memory" else 4 * count)
    squares = np.arange(count, dtype=np.uint32) ** 2
    wanted = squares << 5 | squares >> 27

    def shape(threads):
        right, wrong = (kernel.bind(-(-count // threads), threads, out, np.uint32(count), np.uint32(f)) for f in (0, 1))
        launched = 0

        def launch():
            nonlocal launched
            launched += 1
            if fault == "crash":
                os.abort()
            if fault == "hang":
                time.sleep(600)
            while fault == "noise":
                print("noise " * 1000)
            while fault == "chatter":
                context.log("chatter " * 1000)
            if fault == "bug":
                raise KeyError("oops")
            if fault == "idle" and launched > 1:
                return
            (wrong if fault == "gate" or (fault == "timing" and launched > 1) else right)()

        return Variant(f"t{threads}", launch, lambda: expect("out", out.read(np.uint32), wanted), lambda: out.fill(255))

    if fault in ("ceiling", "late"):
        top = shape(64)
        top.role, resets = "ceiling", iter([True, fault == "ceiling"])
        top.reset = lambda: next(resets) or os.abort()
        return [shape(32), top]
    return [shape(32), shape(64), Absent("vendor", "not installed")]


def cases(context):
    count = context.settings.integer("count", 100_003, 1, 1 << 30)
    for name in ("first", "second", "third") if context.group == "main" else [context.group]:
        fault = context.settings.get("fault") if name == "second" else None
        yield Case(name, Unit("Mitem/s", 1e6), count, partial(variants, context, count, fault), choose=name == "third")


def derive(context, rows):
    if context.settings.get("fault") == "derive" and context.group == "main":
        os.abort()
    first, third = ([row for row in rows if row.case == case] for case in ("first", "third"))
    return [ratio("third over first", third, first)] if context.group == "main" else []
