"""The Pulumi program, under the name that project folders import."""

from gpubench.infra.pulumi.program import main

__all__ = ["main"]
