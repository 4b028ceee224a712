"""A virtual environment on top of this Python: it sees every package of the image, and installs into itself."""

import importlib.metadata
import re
import shutil
import site
import sys
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import Distribution
from pathlib import Path

# Debian's own packages have versions such as 0.23ubuntu1, at which uv stops.
_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*([._-]?(a|b|rc|post|dev)\d*)*(\+[\w.]+)?")
_LAUNCHER = """\
#!/bin/sh
'''exec' "${{0%/*}}/python" "$0" "$@"
'''
import sys
from {module} import {top}
if __name__ == "__main__":
    sys.exit({function}())
"""


def overlay(folder: Path) -> Path:
    """Returns its python."""
    nested = sys.prefix != sys.base_prefix
    venv.create(folder, system_site_packages=not nested, symlinks=True)
    if nested:
        # PREFIXES is where NVIDIA's loaders look for their wheels.
        lines = [f"import site; site.addsitedir({each!a})" for each in site.getsitepackages()]
        lines.append(f"import site; site.PREFIXES.append({sys.prefix!a})")
        # Such files are read in the order of their names, and what is installed here must come first.
        (site_packages(folder) / "zz-overlay.pth").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / "bin" / "python"


def site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/python*/site-packages"))


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def packages_in(paths: list[str]) -> dict[str, Distribution]:
    """By name, the first of each. A folder's own name is many times quicker to read than its metadata."""
    found: dict[str, Distribution] = {}
    for folder in (each for path in paths for each in sorted(Path(path).glob("*.*-info"))):
        found.setdefault(normal(folder.stem.partition("-")[0]), importlib.metadata.PathDistribution(folder))
    return found


def add_launchers(folder: Path, image: dict[str, Distribution]) -> None:
    """The image's own `pytest` or `pip` would start the image's Python, which sees nothing that is installed here."""
    points = [each for package in image.values() for each in package.entry_points if each.group == "console_scripts"]
    for point in points:
        path = folder / "bin" / point.name
        if point.attr and path.name == point.name and not path.exists():
            top = point.attr.partition(".")[0]
            path.write_text(_LAUNCHER.format(module=point.module, top=top, function=point.attr), encoding="utf-8")
            path.chmod(0o755)


@contextmanager
def seen_by_uv(folder: Path, image: dict[str, Distribution]) -> Iterator[None]:
    """uv counts only an environment's own packages as installed. So meanwhile each of the image's has a stub there.

    A stub lists no file but its own: where uv wants another version, removing the old one leaves the image alone.
    """
    place = site_packages(folder)
    own, stubs = packages_in([str(place)]), []
    for name, package in image.items():
        version = package.version or ""
        if name in own or not _VERSION.fullmatch(version):
            continue
        stub = place / f"{name.replace('-', '_')}-{version}.dist-info"
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Provides-Extra: {extra}" for extra in package.metadata.get_all("Provides-Extra") or []]
        # A vendor's build of PyTorch often names packages that its image has in another form.
        lines += [f"Requires-Dist: {each}" for each in (package.requires or [] if name != "torch" else [])]
        stub.mkdir()
        (stub / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (stub / "RECORD").write_text("".join(f"{stub.name}/{each},,\n" for each in ("METADATA", "RECORD", "STUB")))
        (stub / "STUB").touch()
        stubs.append(stub)
    try:
        yield
    finally:
        for stub in stubs:
            if (stub / "STUB").exists():
                shutil.rmtree(stub)
