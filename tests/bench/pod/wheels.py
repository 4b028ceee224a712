"""Packages for an index of a test's own."""

import textwrap
import zipfile
from inspect import getsource


def wheel(folder, name, version, requires=(), code=""):
    """Its module has `version`, and its program prints the version of the module that it is given."""
    info, path = f"{name}-{version}.dist-info", f"{folder}/{name}-{version}-py3-none-any.whl"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    main = "def main():\n    import sys; print(__import__(sys.argv[1]).version)"
    files = {
        f"{name}.py": f"version = {version!r}\n{main}\n{code}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    with zipfile.ZipFile(path, "w") as file:
        for each, text in files.items():
            file.writestr(each, text)
        file.writestr(f"{info}/RECORD", "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"]))
    return path


def project(name):
    """The files of one whose build needs nothing installed, and turns `native.c` into the version of its module."""
    backend = f"""
        def build_editable(folder, *_, **__):
            return wheel(folder, {name!r}, "1", code=f"version = {{open('native.c').read()!r}}").rpartition("/")[2]
        build_wheel = build_editable
    """
    return {
        "pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n",
        "backend.py": f"import zipfile\n{getsource(wheel)}{textwrap.dedent(backend)}",
    }
