"""Each fill as a share of memset, in the pack's shape and in others, through the pack's own check and timing.

    python -m tests.on_card.rng

A shape is threads x steps / resident blocks, in the tile layout. The pack's own is under `tile` and `chunk`.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

from gpubench.harness.backends.registry import choose
from gpubench.harness.measure.stopping import Pace
from gpubench.harness.measure.timing import Bench, Trial
from gpubench.harness.pack import Context, Variant
from gpubench.harness.spec.request import PACKS
from gpubench.packs.rng import fill, pack

OTHERS = [(256, 4, 4), (128, 8, 6), (64, 16, 8)]
PACE = Pace(0.05, 5)


def shaped(threads, steps, resident):
    return mock.patch.multiple(fill, THREADS=threads, STEPS=steps, RESIDENT=resident, LAYOUTS={"tile": threads})


def variants(kernels, chosen, case, others):
    yield from (each for each in case.variants() if each.role != "competitor")
    output = fill.Output.allocate(kernels.device, chosen.sequence, case.detail["elements"] * chosen.parts)
    check = fill.Expected(output, pack.GENERATOR, chosen.start).check
    for shape in others:
        with shaped(*shape):
            launch = kernels.bind(output, pack.GENERATOR, chosen.start, "tile")
        yield Variant("{}x{}/{}".format(*shape), launch, check, output.poison)


def main(device):
    kernels, others = fill.Kernels(device, PACKS / "rng"), OTHERS[: None if device.info.kind == "gpu" else 1]
    for shape in others:
        with shaped(*shape):
            for chosen in pack.FILLS:
                kernels.program(chosen.sequence, chosen.start, "tile")
    print(f"{device.info.name}, {device.info.toolkit}")
    titles = ["tile", "chunk", *("{}x{}/{}".format(*shape) for shape in others)]
    print(f"{'':22}{'memset GiB/s':>13}" + "".join(f"{title:>9}" for title in titles))
    for chosen, case in zip(pack.FILLS, list(pack.cases(Context(device, kernels.folder))), strict=True):
        trial = Trial(
            replace(case, variants=partial(variants, kernels, chosen, case, others)), Bench(device, log=print)
        )
        trial.gate()
        rows = {row.variant: row for row in trial.measure(PACE)}
        shares = (rows[title].detail.get("ceiling_share", 0) for title in titles)
        print(f"{chosen.name:22}{rows['memset'].value or 0:13.4g}" + "".join(f"{share:9.1%}" for share in shares))


if __name__ == "__main__":
    main(choose().first.device)
