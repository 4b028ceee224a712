"""What a version of a workload needs installed. The client works it out, and the pod does it."""

from dataclasses import dataclass, field


@dataclass
class Needs:
    key: str = "plain"  # names the environment: it is equal where the dependencies are
    folder: str = "."  # in the tree; paths start here
    apt: list[str] = field(default_factory=list)
    pip: list[str] = field(default_factory=list)  # words of `pip install`
    indexes: list[str] = field(default_factory=list)  # such options as --index-url, there or in a file that they name
    pip_cuda: list[list[str]] = field(default_factory=list)  # the same, for each that the run can do without
    pip_rocm: list[list[str]] = field(default_factory=list)
    projects: list[str] = field(default_factory=list)  # words that install folders of the tree
    sources: str = ""  # changes when the projects must be built again
    # For a project that compiles against PyTorch, and so must be built in the environment that it will run in.
    build_with: list[str] = field(default_factory=list)
    pythons: list[int] = field(default_factory=list)  # the minor versions that will do, the best first; empty for any
    torch: bool = False  # an image that has PyTorch would save a long download
    vulkan: bool = False  # the run has rows for it, if the pod has its driver
    env: dict[str, str] = field(default_factory=dict)  # for the installer
