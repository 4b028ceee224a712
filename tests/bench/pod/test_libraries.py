import pytest

from gpubench.bench.pod import libraries, machine


@pytest.mark.parametrize(
    ("driver", "toolkit", "installed", "required", "major"),
    [
        (13, 12, {}, ["cuda-bindings==12.*"], 12),
        (13, 13, {}, ["cuda-bindings==13.*"], 13),
        (13, None, {}, ["cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.*"], 13),
        (12, 13, {}, ["cuda-bindings==12.*", "nvidia-cuda-nvrtc-cu12"], 12),
        (14, 11, {}, ["cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.*"], 13),
        (13, 13, {"cuda-bindings": "12.9", "nvidia-cuda-nvrtc-cu12": "12.8"}, [], 12),
        (None, 12, {}, [], 12),
    ],
)
def test_cuda_packages_fit_the_driver_and_the_toolkit(
    tmp_path, monkeypatch, driver, toolkit, installed, required, major
):
    if toolkit:
        (tmp_path / "lib64").mkdir()
        (tmp_path / "lib64" / f"libnvrtc.so.{toolkit}.8.93").touch()
    there = dict.fromkeys([*libraries.LIBRARIES, "pyopencl", "nvidia-ml-py"], "1") | installed
    monkeypatch.setattr(machine, "driver", lambda: (driver or 0, 0))
    monkeypatch.setattr(machine, "toolkit", lambda: tmp_path if toolkit else None)
    assert (libraries.missing(there.get), libraries.cuda_major(there.get)) == ((required, []), major)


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


def test_every_library_has_a_pin_and_nvrtc_is_no_newer_than_the_driver(monkeypatch):
    assert {line.partition("==")[0] for line in libraries.pins(libraries.PINNED)} == set(libraries.PINNED)
    for driver, pin in (((12, 8), "nvidia-cuda-nvrtc-cu12<12.9"), ((13, 0), "nvidia-cuda-nvrtc<13.1")):
        monkeypatch.setattr(machine, "driver", lambda driver=driver: driver)
        assert libraries.pins([libraries.NVRTC_WHEELS[driver[0]]]) == [pin]


@pytest.mark.parametrize(("amd", "optional"), [(True, ["rocm-bindings-hip"]), (False, [])])
def test_an_amd_pod_gets_hips_bindings_and_can_do_without(monkeypatch, amd, optional):
    monkeypatch.setattr(machine, "driver", lambda: (0, 0))
    monkeypatch.setattr(machine, "has_rocm", lambda: amd)
    assert libraries.missing(dict.fromkeys([*libraries.LIBRARIES, "pyopencl"], "1").get) == ([], optional)
