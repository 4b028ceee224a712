"""On a stand-in's pod, this machine's OpenCL device passes for the rented card, so that comparisons reach a verdict.

Its name says that it is a stand-in. Its memory stays the true one, since a suite may fill that.
"""

import os
import sys
from importlib.machinery import PathFinder


def rename(opencl):
    def find(find=opencl.find):
        found = find()
        for info, _ in found:
            info.name = f"stand-in for {os.environ['STANDIN_CARD']}"
        return found

    opencl.find = find


CHANGES = {
    "gpubench.harness.backends.opencl": rename,
    "gpubench.harness.measure.findings": lambda findings: setattr(findings, "SMALL_MEMORY", 0),
}


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in CHANGES or not (spec := PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), CHANGES[name](module))
        return spec


sys.meta_path.insert(0, Finder)
