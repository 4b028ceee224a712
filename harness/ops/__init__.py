"""PyTorch callables and KernelBench files as a kernel pack. Only `declare` and `pack` import without PyTorch."""
