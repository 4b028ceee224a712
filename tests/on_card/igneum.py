"""Every shape of igneum-v1 beside its ceiling: inside the L2, in a burst, and sustained, with its clock and power.

    python -m tests.on_card.igneum [SECONDS]

Each shape passes the pack's gate first, and its check last. A star marks those that the pack offers.
"""

import importlib
import statistics
import sys
import time

from msgspec import structs

from gpubench.errors import GpubenchError
from gpubench.harness.backends.registry import choose
from gpubench.harness.measure import findings, telemetry
from gpubench.packs.igneumhash.ceiling import Chase
from gpubench.packs.igneumhash.output import Output
from gpubench.packs.igneumhash.search import Search

v1 = importlib.import_module("gpubench.packs.igneum-v1.v1")

WARP_CHANGES = [{"SPLIT_SUMS": 0}, {"CALL_CHAIN": 0}, {"TOGETHER": 4}]
HEATING_S = 4


def shapes(puzzle, info):
    offered = puzzle.shapes(info)
    found = {f"* {shape.name}": shape for shape in offered}
    if any(shape.source for shape in offered):
        found |= {f"  {shape.name}": shape for shape in puzzle.shapes(structs.replace(info, shared_bytes=0))}
        found |= {f"  32x8 {changes}": puzzle.warp_shape(**changes) for changes in WARP_CHANGES}
    return found


def burst(device, launch, hashes):
    rates = []
    for _ in range(3):
        time.sleep(0.03)
        rates.append(hashes / device.time(launch).device_s / 1e6)
    return statistics.median(rates)


def sustained(device, launch, hashes, seconds):
    """Mhash/s, MHz and watts, without the first third."""
    sensor, taken = telemetry.sensor(device.info.vendor, device.info.uuid, device.info.pci_bus), []
    ending = time.monotonic() + seconds
    while time.monotonic() < ending:
        taken.append((device.time(launch, 3).device_s / 3, sensor.read(0)))
    times, readings = zip(*taken[len(taken) // 3 :], strict=True)
    state = (findings.known(getattr(each, key) for each in readings) or [0] for key in ("clock_mhz", "watts"))
    return hashes / statistics.fmean(times) / 1e6, *map(statistics.fmean, state)


def main(device, seconds):
    on_card = device.info.kind == "gpu"
    puzzles = (v1.V1(16, 1), v1.V1(1024, 32)) if on_card else (v1.V1(1, 1), v1.V1(2, 1))
    batch, found = v1.BATCH if on_card else 256, shapes(puzzles[1], device.info)
    programs = {title: puzzles[1].compile(device, shape) for title, shape in found.items()}
    tables, output = [puzzle.build_table(device) for puzzle in puzzles], Output(device, batch)
    chase = Chase(device, puzzles[1], tables[1], batch).fastest()
    ceiling = burst(device, chase.launch, chase.work)
    print(f"{device.info.name}, {device.info.toolkit}: the ceiling is {ceiling:.4g} Mhash/s")

    passed = {}
    for title, shape in found.items():
        try:
            kernel = shape.kernel(programs[title])
            small, large = (
                Search(each, shape, kernel, table, output) for each, table in zip(puzzles, tables, strict=True)
            )
            list(large.gate(whole=True))
            passed[title] = large, burst(device, small.launch, batch), burst(device, large.launch, batch)
        except GpubenchError as error:
            print(f"{title}: {error}")
    print(f"{'':30}{'in L2':>8}{'burst':>8}{'steady':>8}{'share':>7}{'MHz':>6}{'W':>5}")
    for place, (title, (search, in_l2, rested)) in enumerate(passed.items()):
        try:
            search.reset()
            if on_card and not place:
                sustained(device, search.launch, batch, HEATING_S)
            rate, mhz, watts = sustained(device, search.launch, batch, seconds)
            search.check()
            print(f"{title:30}{in_l2:8.4g}{rested:8.4g}{rate:8.4g}{rate / ceiling:7.1%}{mhz:6.0f}{watts:5.0f}")
        except GpubenchError as error:
            print(f"{title}: {error}")


if __name__ == "__main__":
    main(choose().first.device, float(sys.argv[1]) if sys.argv[1:] else 3.5)
