"""The pod's end of the admission check: prints what the machine has, as one line of JSON. It judges nothing.

Its text is sent to a pod on which nothing is installed yet, so it needs only Python's standard library.
"""

from __future__ import annotations

import ctypes
import glob
import json
import os
import re
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

PATIENCE_S = 30  # for a driver that hangs. A healthy card answers in about a second
WORDS = 1 << 16
FACTOR = 2654435761
LOAD_SAMPLES, LOAD_GAP_S = 3, 0.1
# out[i] = i * FACTOR. The driver compiles this for any card.
PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry fill(.param .u64 out) {{
    .reg .b32 %r<5>;
    .reg .b64 %a<3>;
    ld.param.u64 %a0, [out];
    cvta.to.global.u64 %a0, %a0;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r0, %r1, %r2;
    mul.lo.u32 %r4, %r3, {FACTOR};
    mul.wide.u32 %a1, %r3, 4;
    add.u64 %a2, %a0, %a1;
    st.global.u32 [%a2], %r4;
    ret;
}}
""".encode()

Facts = dict[str, Any]


class DriverError(Exception):
    pass


class Cuda:
    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")

    def __call__(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            text = c_char_p()
            self.library.cuGetErrorName(status, byref(text))
            raise DriverError(f"{name.removesuffix('_v2')} gave {(text.value or b'error %d' % status).decode()}")

    def describe(self, ordinal: int) -> tuple[c_int, Facts]:
        device, memory, name, identity = c_int(), c_size_t(), ctypes.create_string_buffer(256), (ctypes.c_char * 16)()
        self("cuDeviceGet", byref(device), ordinal)
        self("cuDeviceGetName", name, len(name), device)
        self("cuDeviceTotalMem_v2", byref(memory), device)
        self("cuDeviceGetUuid", identity, device)
        return device, {
            "name": name.value.decode(errors="replace"),
            "memory_bytes": memory.value,
            "uuid": f"GPU-{uuid.UUID(bytes=identity.raw)}",
        }

    def run_kernel(self, device: c_int, gpu: Facts) -> None:
        context, module, function, out = c_void_p(), c_void_p(), c_void_p(), c_uint64()
        words = (c_uint * WORDS)()
        try:
            self("cuDevicePrimaryCtxRetain", byref(context), device)
            self("cuCtxSetCurrent", context)
            self("cuModuleLoadData", byref(module), PTX)
            self("cuModuleGetFunction", byref(function), module, b"fill")
            self("cuMemAlloc_v2", byref(out), c_size_t(ctypes.sizeof(words)))
            arguments = (c_void_p * 1)(ctypes.addressof(out))
            self("cuLaunchKernel", function, WORDS // 256, 1, 1, 256, 1, 1, 0, None, arguments, None)
            self("cuMemcpyDtoH_v2", words, out, c_size_t(ctypes.sizeof(words)))
        except DriverError as error:
            gpu["kernel"] = str(error)
            return
        wrong = sum(word != index * FACTOR % (1 << 32) for index, word in enumerate(words))
        gpu["kernel"] = f"{wrong} of the {WORDS} words that a kernel wrote are wrong" if wrong else "ok"


class Nvml:
    """What cannot be read is None."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libnvidia-ml.so.1")
        if self.library.nvmlInit_v2():
            raise OSError

    def succeeds(self, name: str, *arguments: object) -> bool:
        function = getattr(self.library, f"nvml{name}", None)
        return bool(function and not function(*arguments))

    def number(self, name: str, *arguments: object, kind: Any = c_uint) -> int | None:
        value = kind()
        return int(value.value) if self.succeeds(f"DeviceGet{name}", *arguments, byref(value)) else None

    def text(self, name: str, *arguments: object) -> str | None:
        text = ctypes.create_string_buffer(96)
        return text.value.decode(errors="replace") if self.succeeds(name, *arguments, text, len(text)) else None

    def cards(self) -> dict[str | None, Facts]:
        """By UUID, since NVML numbers them differently from CUDA."""
        handles = [c_void_p() for _ in range(self.number("Count_v2") or 0)]
        handles = [
            each for at, each in enumerate(handles) if self.succeeds("DeviceGetHandleByIndex_v2", at, byref(each))
        ]
        loads = []
        for sample in range(LOAD_SAMPLES):
            time.sleep(LOAD_GAP_S if sample else 0)
            loads.append([self.load(handle) for handle in handles])
        return {
            self.text("DeviceGetUUID", handle): {
                "busy_percent": None if None in load else min(load),
                **self.state(handle),
            }
            for handle, *load in zip(handles, *loads)  # noqa: B905  (a pod's Python may be 3.9)
        }

    def load(self, handle: c_void_p) -> Any:
        rates = (c_uint * 2)()
        return rates[0] if self.succeeds("DeviceGetUtilizationRates", handle, rates) else None

    def state(self, handle: c_void_p) -> Facts:
        limit, default = (self.number(name, handle) for name in ("EnforcedPowerLimit", "PowerManagementDefaultLimit"))
        # Version, total, reserved, free, used. The first version of the call counts the driver's reserve as used.
        memory = (c_uint64 * 5)(2 << 24 | 40)
        rows = [c_uint() for _ in range(4)]  # corrected, uncorrected, pending, failed
        remapping = self.succeeds("DeviceGetRemappedRows", handle, *map(byref, rows))
        return {
            "used_bytes": memory[4] if self.succeeds("DeviceGetMemoryInfo_v2", handle, memory) else None,
            "limit_watts": limit and limit / 1e3,
            "default_limit_watts": default and default / 1e3,
            "uncorrected_errors": self.number("TotalEccErrors", handle, 1, 0, kind=c_uint64),
            "remap_pending": bool(remapping and rows[2].value),
            "remap_failed": bool(remapping and rows[3].value),
        }


def nvidia(found: Facts) -> None:
    cards = {}
    with suppress(OSError):
        nvml = Nvml()  # first: our own contexts would look like a neighbour's
        found["driver"], cards = nvml.text("SystemGetDriverVersion"), nvml.cards()
    try:
        cuda, count = Cuda(), c_int()
        cuda("cuInit", 0)
        cuda("cuDeviceGetCount", byref(count))
        described = [cuda.describe(ordinal) for ordinal in range(count.value)]
    except (OSError, AttributeError, DriverError) as error:
        found["error"] = str(error)
        return
    for _, gpu in described:
        gpu.update(cards.get(gpu["uuid"], {}), kernel=f"a kernel had not run after {PATIENCE_S} s")
        found["gpus"].append(gpu)
    for thread in [started(cuda.run_kernel, *each) for each in described]:
        thread.join()


def amd(found: Facts, system: str = "") -> None:
    """Sysfs lists all of the host's cards. Ours are those whose device file is here."""

    def read(pattern: str) -> str:
        for path in sorted(glob.glob(pattern)):
            with suppress(OSError), open(path, errors="replace") as file:
                return file.read().strip()
        return ""

    def number(pattern: str, scale: int = 1, label: str = "") -> int | None:
        digits = re.match(rf"{label}(\d+)", read(pattern))
        return int(digits[1]) // scale if digits else None

    try:
        os.close(os.open(f"{system}/dev/kfd", os.O_RDWR))
    except OSError as error:
        found["error"] = f"/dev/kfd cannot be opened: {error.strerror}"
        return
    for node in sorted(glob.glob(f"{system}/dev/dri/renderD*")):
        card = f"{system}/sys/class/drm/{os.path.basename(node)}/device"
        if read(f"{card}/vendor") == "0x1002":
            gpu = {
                "name": read(f"{card}/product_name") or None,
                "memory_bytes": number(f"{card}/mem_info_vram_total"),
                "used_bytes": number(f"{card}/mem_info_vram_used"),
                "busy_percent": number(f"{card}/gpu_busy_percent"),
                "limit_watts": number(f"{card}/hwmon/*/power1_cap", 10**6),
                "default_limit_watts": number(f"{card}/hwmon/*/power1_cap_default", 10**6),
                "uncorrected_errors": number(f"{card}/ras/umc_err_count", label="ue: "),
            }
            found["gpus"].append(gpu)


def started(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def main() -> None:
    began = time.monotonic()
    found: Facts = {"gpus": [], "error": None, "driver": None}
    with suppress(OSError):
        found["disk_bytes"], _, found["disk_free_bytes"] = shutil.disk_usage(".")
    thread = started({"nvidia": nvidia, "amd": amd}[sys.argv[1]], found)
    thread.join(PATIENCE_S)
    if thread.is_alive() and not found["gpus"]:
        found["error"] = f"the driver had not answered after {PATIENCE_S} s"
    print(json.dumps({**found, "seconds": round(time.monotonic() - began, 3)}), flush=True)
    os._exit(0)  # without waiting for the driver to clear up


if __name__ == "__main__":
    main()
