"""Compile a pack's kernels for the cards that we rent, with NVRTC and no card.

from tests.packs.compiling import compile_for, every_architecture

@every_architecture
def test_it_compiles(arch):
    compile_for(arch, FOLDER / "copy.cl", {"THREADS": 256}, kernels=["copy"])
"""

import importlib

import pytest

ARCHITECTURES = ("sm_86", "sm_89", "sm_90", "sm_120")
every_architecture = pytest.mark.parametrize("arch", ARCHITECTURES)


def compile_for(arch, source, defines=None, *, kernels=(), options=()):
    """The cubin, which must hold each of `kernels`. Skips where NVRTC is not installed."""
    pytest.importorskip("cuda.bindings.nvrtc", reason="cuda-bindings is not installed")
    nvrtc = importlib.import_module("gpubench.harness.backends.nvrtc")
    cubin = nvrtc.compile_cubin(source, defines, arch, options)
    assert cubin.startswith(b"\x7fELF")
    for name in kernels:
        assert f".text.{name}\0".encode() in cubin, f"no kernel {name} for {arch}"
    return cubin
