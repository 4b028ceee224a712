"""Rent GPUs, measure them behind a correctness gate, and prove that billing stopped. See docs/python.md."""

import importlib

TYPE_CHECKING = False  # importing `typing` would take most of the time of `import gpubench`

if TYPE_CHECKING:
    from gpubench.bench.api import RunError, Verdicts, compare, load, run
    from gpubench.bench.results.runs import Row, Run
    from gpubench.errors import GpubenchError
    from gpubench.harness.ops.declare import op

__version__ = "0.1.0"
__all__ = ["GpubenchError", "Row", "Run", "RunError", "Verdicts", "compare", "load", "op", "run"]

# Each is imported when it is first used: a pod has no client libraries, and the client no PyTorch.
_MODULES = {
    **dict.fromkeys(["RunError", "Verdicts", "compare", "load", "run"], "bench.api"),
    **dict.fromkeys(["Row", "Run"], "bench.results.runs"),
    "GpubenchError": "errors",
    "op": "harness.ops.declare",
}

if not TYPE_CHECKING:  # a checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
