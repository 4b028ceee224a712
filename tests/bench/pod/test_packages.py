import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gpubench.bench.pod import machine, packages

NOTHING = {"pip": [], "pip_cuda": [], "pip_rocm": []}


def wheel(folder, name, version):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}.py", f"version = {version}")
        file.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")


def test_a_python_that_has_everything_is_used_as_it_is(tmp_path):
    said = []
    assert packages.prepare_python(tmp_path / "venv", NOTHING | {"pip": ["numpy"]}, said.append) == Path(sys.executable)
    assert said == []


def test_a_package_is_installed_once_and_again_only_for_another_version(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    said, seen = [], []
    for version in (1, 2):
        wheel(tmp_path, "gadget", version)
    for version in (1, 1, 2):
        python = packages.prepare_python(tmp_path / "venv", NOTHING | {"pip": [f"gadget=={version}"]}, said.append)
        seen.append(subprocess.check_output([python, "-c", "import gadget, tomli; print(gadget.version)"], text=True))
    assert seen == ["1\n", "1\n", "2\n"]
    assert said == ["Installing gadget==1.", "Installing gadget==2."]


@pytest.mark.parametrize(
    ("driver", "toolkit", "installed", "required", "cupy"),
    [
        (13, 12, {}, ["cuda-bindings==12.*"], "cupy-cuda12x"),
        (13, 13, {}, ["cuda-bindings==13.*"], "cupy-cuda13x"),
        (13, None, {}, ["cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.*"], "cupy-cuda13x"),
        (12, 13, {}, ["cuda-bindings==12.*", "nvidia-cuda-nvrtc-cu12"], "cupy-cuda12x"),
        (14, 11, {}, ["cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.*"], "cupy-cuda13x"),
        (13, 13, {"cuda-bindings": "12.9", "nvidia-cuda-nvrtc-cu12": "12.8"}, [], "cupy-cuda12x"),
        (None, 12, {}, [], None),
    ],
)
def test_cuda_packages_fit_the_driver_and_the_toolkit(
    tmp_path, monkeypatch, driver, toolkit, installed, required, cupy
):
    if toolkit:
        (tmp_path / "lib64").mkdir()
        (tmp_path / "lib64" / f"libnvrtc.so.{toolkit}.8.93").touch()
    there = dict.fromkeys([*packages.LIBRARIES, "pyopencl", "nvidia-ml-py"], "1") | installed
    monkeypatch.setattr(machine, "driver", lambda: (driver or 0, 0))
    monkeypatch.setattr(machine, "toolkit", lambda: tmp_path if toolkit else None)
    monkeypatch.setattr(packages, "_version", there.get)
    assert packages.requirements(NOTHING | {"pip_cuda": ["cupy-cuda{cuda}x"]}) == (required, [cupy] if cupy else [])


def test_the_toolkit_is_put_on_the_paths_that_ssh_leaves_bare(tmp_path, monkeypatch):
    for name in ("bin", "lib64"):
        (tmp_path / name).mkdir()
    (tmp_path / "lib64" / "libnvrtc.so.12").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "/usr/bin")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    env = machine.environment()
    assert env["PATH"].startswith("/usr/bin:")
    assert str(tmp_path / "bin") in env["PATH"].split(":")
    assert str(tmp_path / "lib64") in env["LD_LIBRARY_PATH"].split(":")
    assert "" not in env["LD_LIBRARY_PATH"].split(":")


def test_our_libraries_get_their_tested_version_unless_the_pack_needs_another(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    for version in (1, 2):
        wheel(tmp_path, "gadget", version)
    (tmp_path / "constraints.txt").write_text("gadget==1\n")
    monkeypatch.setattr(packages, "CONSTRAINTS", tmp_path / "constraints.txt")
    monkeypatch.setattr(packages, "LIBRARIES", ["gadget"])
    monkeypatch.setattr(packages, "PINNED", ["gadget"])
    monkeypatch.setattr(machine, "has_rocm", lambda: True)
    for asked, version in (({}, "1"), ({"pip": ["gadget>=2"], "pip_rocm": ["gadget"], "pip_cuda": ["gadget"]}, "2")):
        python = packages.prepare_python(tmp_path / "venv", NOTHING | asked, print)
        shown = subprocess.check_output([python, "-c", "import gadget; print(gadget.version)"], text=True)
        assert shown.strip() == version


def test_every_library_has_a_pin_and_nvrtc_is_no_newer_than_the_driver(monkeypatch):
    assert {line.partition("==")[0] for line in packages.pins(packages.PINNED, False)} == set(packages.PINNED)
    for driver, pin in (((12, 8), "nvidia-cuda-nvrtc-cu12<12.9"), ((13, 0), "nvidia-cuda-nvrtc<13.1")):
        monkeypatch.setattr(machine, "driver", lambda driver=driver: driver)
        assert packages.pins([packages.NVRTC_WHEELS[driver[0]]], False) == [pin]
