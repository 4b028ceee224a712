"""Rent GPUs, measure them behind a correctness gate, and prove that billing stopped."""

__version__ = "0.1.0"
