from gpubench.bench.setup import tools


def test_opencl_is_mended_for_each_python_and_after_installing_again(tmp_path, monkeypatch):
    shared, probes = tmp_path / "tools", []
    (shared / "etc/OpenCL/vendors").mkdir(parents=True)
    (shared / "etc/OpenCL/vendors/pocl.icd").write_text("conda's")
    (tmp_path / "venv/bin").mkdir(parents=True)
    monkeypatch.setattr(tools, "_install", lambda *_: None)

    def set_up(icd):
        monkeypatch.setattr(tools, "_wheels_icd", lambda: icd)
        monkeypatch.setattr(tools, "opencl_works", lambda: probes.append(icd) or icd.read_text() == "conda's")
        tools.provide(tmp_path / "venv", shared, print, sshd=False)

    for name in ("one", "another", "another"):
        icd = tmp_path / f"{name}.icd"
        icd.write_text("the wheel's")
        set_up(icd)
        assert icd.read_text() == "conda's"
    probes.clear()
    set_up(icd)
    assert probes == []
