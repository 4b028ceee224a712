"""The stream, reduce and gemm packs' own kernels, unchanged, on every device. The sizes suit a CPU too."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gpubench.harness.pack import Case, Context, Measurement, Settings, Variant
from gpubench.packs.common import arrays, sums
from gpubench.packs.common.sizes import Knob, memory_case
from gpubench.packs.gemm import pack as gemm
from gpubench.packs.stream import pack as stream

SAXPY = "saxpy"


def names(settings: Settings) -> list[str]:
    return [SAXPY, "reduce", "gemm"]


def cases(context: Context) -> Iterator[Case]:
    device = context.device
    arrays.program(device)
    stream.program(device, "float32", stream.SHAPES[0])
    sums.program(device, "float32", False, sums.SHAPES[0])
    gemm.program(device, "f32")
    gemm.portable_program(device, "f32")

    def only(make: Callable[[str], Variant]) -> list[Variant]:
        return [make(f"{device.info.backend} {device.info.kind}")]

    length, rows = (1 << 22, 256) if context.quick else (1 << 25, 1024)
    size = Knob("length", length).fit(context, length, length, 2, lambda count: 4 * count)
    order = Knob("rows", rows).fit(context, rows, rows, 3, lambda order: 4 * order**2)
    saxpy = partial(only, lambda name: stream.Saxpy(device, size.count).variant(name))
    total = partial(only, lambda name: sums.Sum(device, "float32", size.count).variant(name))
    product = partial(only, lambda name: gemm.Product(device, "f32", order.count).variant(name))
    yield memory_case(SAXPY, size, 12, saxpy, held=8)
    yield memory_case("reduce", size, 4, total)
    # Without `headline`, a lane that skips it would put "skipped" in the results row.
    yield gemm.case("gemm", "f32", order, product, headline=False)


def derive(context: Context, rows: Sequence[Measurement]) -> Iterator[Measurement]:
    """saxpy is exact, so all devices must give the same bits. The others were each held to the exact result."""
    exact = [row for row in rows if row.case == SAXPY and row.status == "ok"]
    exact = [row for row in exact if row.detail.get("length") == exact[0].detail.get("length")]
    row = Measurement(stage="", pack="", case="saxpy bit for bit", status="ok", unit="devices", role="derived")
    if len(exact) < 2:
        row.status, row.reason = "skipped", "saxpy ran on fewer than two back ends or devices at one size"
    elif len({each.answer for each in exact}) > 1:
        answers = ", ".join(f"{each.variant} gave {each.answer}" for each in exact)
        row.status, row.reason, row.detail = "failed", f"the checksums differ: {answers}", {"mismatch": True}
    else:
        row.value, row.answer = len(exact), exact[0].answer
    yield row
