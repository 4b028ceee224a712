"""`pulumi-resource-gpubench`, under the name that project folders start."""

from gpubench.infra.pulumi.provider import main

__all__ = ["main"]
