"""Loopback stand-ins for the clouds. `python -m tests.standins` runs them by hand."""

from tests.standins.intake import Intake
from tests.standins.runpod import RunPodStandIn
from tests.standins.vast import VastStandIn

__all__ = ["Intake", "RunPodStandIn", "VastStandIn"]
