"""Devices, and the back ends that drive them. The client reads this list too, so it imports none of them."""

from typing import NamedTuple


class Backend(NamedTuple):
    module: str  # its `find()` gives each device's Info, with the function that opens it as a Device
    needs: str


# The best first. One that sees the same card as an earlier one takes from it what it cannot read itself.
BACKENDS = {
    "cuda": Backend(f"{__name__}.cuda", "an NVIDIA driver, NVRTC and the cuda-bindings package"),
    "opencl": Backend(
        f"{__name__}.opencl", "an OpenCL driver with its ICD file; `make setup` installs one for the CPU"
    ),
}
