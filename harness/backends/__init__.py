"""Devices, and the back ends that drive them. The client reads this list too, so it imports none of them."""

from typing import NamedTuple

PCI_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel"}


class Backend(NamedTuple):
    module: str  # its `find()` gives each device's Info, with the function that opens it as a Device
    needs: str
    # Looked for only by --backend, or by a stage on all `devices`. It need not take every kernel that the others do.
    on_request: bool = False
    vendor: str | None = None  # where it drives only one vendor's cards


# The best first. One that sees the same card as an earlier one takes from it what it cannot read itself.
BACKENDS = {
    "cuda": Backend(f"{__name__}.cuda", "an NVIDIA driver, NVRTC and the cuda-bindings package", vendor="nvidia"),
    "opencl": Backend(
        f"{__name__}.opencl", "an OpenCL driver with its ICD file; `gpubench setup` installs one for the CPU"
    ),
    "hip": Backend(
        f"{__name__}.hip", "AMD's driver, ROCm and the rocm-bindings-hip package", on_request=True, vendor="amd"
    ),
    "vulkan": Backend(
        f"{__name__}.vulkan", "a Vulkan driver, its loader, and gpubench's extra `vulkan`", on_request=True
    ),
}
