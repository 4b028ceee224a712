"""The ways in which a case can end without a figure."""

from gpubench.errors import GpubenchError


class Skip(GpubenchError):
    """This machine cannot run it. The row is kept, with the reason."""


class OutOfMemory(Skip):
    """The device has too little free memory."""

    OPENING = "too little memory"


class Failure(GpubenchError):
    """It should have run and did not. Only this row fails."""


class CompileError(Failure):
    """The compiler refused a kernel."""


class Mismatch(Failure):
    """A wrong answer. Every figure of that pack is withdrawn."""


class DeviceError(Failure):
    """The driver reported a fault, after which its context cannot be trusted."""
