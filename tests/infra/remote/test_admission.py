import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from gpubench.infra.config.cards import load_cards
from gpubench.infra.remote import admission, probe
from gpubench.infra.remote.admission import GIB, Expected, Found, Gpu, judge

H100 = Expected(title="H100 SXM", device_pattern="H100 80GB HBM3", memory_gb=80, disk_gb=20)
HEALTHY = Gpu(
    name="NVIDIA H100 80GB HBM3",
    memory_bytes=79 * GIB,
    kernel="ok",
    used_bytes=0,
    busy_percent=0,
    limit_watts=700,
    default_limit_watts=700,
    uncorrected_errors=0,
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    folder, text = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", text, "-o", folder / "libcuda.so.1"], check=True)
    shutil.copy(folder / "libcuda.so.1", folder / "libnvidia-ml.so.1")
    return folder


@pytest.mark.parametrize(
    ("flaw", "rejection", "finding"),
    [
        ("none", None, None),
        ("no start", "CUDA does not start: cuInit gave CUDA_ERROR_UNKNOWN", None),
        ("crash", "CUDA does not start: the check ended with", None),
        ("missing", "it shows 1 GPU(s), not 2", None),
        ("no context", "GPU 1 does not compute: cuDevicePrimaryCtxRetain gave CUDA_ERROR_UNKNOWN", None),
        ("hang", "GPU 1 does not compute: a kernel had not run after", None),
        ("wrong word", "GPU 1 does not compute: 1 of the 65536 words", None),
        ("neighbour", "GPU 1 has a neighbour: 97% busy, with 0.5 GB in use", None),
        ("ecc", "GPU 1 has had 2 uncorrected memory error(s)", None),
        ("capped", None, "GPU 1 is power-capped at 400 W, below its default of 700 W"),
        ("no nvml", None, "GPU 1 does not tell its memory in use, load, power limit, memory errors"),
    ],
)
def test_the_check_finds_the_flaw_and_its_card(source, connection, driver, monkeypatch, flaw, rejection, finding):
    Path(source.root, "env.sh").write_text(f"echo noise; export LD_LIBRARY_PATH={driver} FLAW='{flaw}'; ulimit -c 0")
    if flaw == "hang":
        monkeypatch.setattr(admission, "_PROBE", admission._PROBE.replace("PATIENCE_S = 30", "PATIENCE_S = 2"))
    verdict = admission.check(source, structs.replace(H100, gpu_count=2, disk_gb=None), connection)
    assert rejection in verdict.rejection if rejection else verdict.rejection is None
    assert verdict.findings[-1:] == ([finding] if finding else [])


@pytest.mark.parametrize(
    ("facts", "rejects", "text"),
    [
        ({"name": "NVIDIA H100 PCIe\x1b[2J"}, True, "the GPU is NVIDIA H100 PCIe, not H100 SXM"),
        ({"memory_bytes": 40 * GIB}, True, "the GPU has 40 GB of memory, not 80"),
        ({"remap_failed": True}, True, "the GPU has bad memory that could not be replaced"),
        ({"used_bytes": 30 * GIB}, True, "the GPU has a neighbour: 30.0 GB in use"),
        ({"used_bytes": 2 * GIB}, False, "the GPU has a neighbour: 2.0 GB in use"),
        ({"busy_percent": 99}, False, "the GPU has a neighbour: 99% busy, with 0.0 GB in use"),
        ({"disk_bytes": 10 * 10**9}, True, "the disk has 10 GB, not 20"),
        ({"disk_free_bytes": 10**8}, True, "the disk has only 0.1 GB free"),
        ({"disk_free_bytes": 5 * 10**9}, False, "the disk has only 5.0 GB free"),
        ({"disk_bytes": None}, False, "the size of the disk could not be read"),
    ],
)
def test_what_rejects_a_rented_host_is_only_a_finding_on_the_users_own(facts, rejects, text):
    disk = {key: facts.get(key, 20 * 10**9) for key in ("disk_bytes", "disk_free_bytes")}
    found = Found(gpus=[structs.replace(HEALTHY, **{key: facts[key] for key in facts.keys() - disk})], **disk)
    rented, own = judge(found, H100), judge(found, structs.replace(H100, rented=False))
    assert (rented.rejection, rented.findings) == ((text, []) if rejects else (None, [text]))
    assert (own.rejection, own.findings) == (None, [text])


def test_of_an_amd_hosts_cards_only_those_with_a_device_file_are_ours(tmp_path):
    found = {"gpus": []}
    probe.amd(found, str(tmp_path))
    assert "/dev/kfd cannot be opened" in found["error"]
    files = {"dev/kfd": "", "dev/dri/renderD129": ""}
    for node in (128, 129):
        facts = {"vendor": "0x1002", "mem_info_vram_total": node, "ras/umc_err_count": "ue: 3\nce: 8"}
        files |= {f"sys/class/drm/renderD{node}/device/{name}": text for name, text in facts.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    probe.amd(found, str(tmp_path))
    assert [(gpu["memory_bytes"], gpu["uncorrected_errors"], gpu["name"]) for gpu in found["gpus"]] == [(129, 3, None)]


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_real_cards_are_admitted_unless_a_fault_was_planted(checkout, card):
    lines = re.findall(r"(?m)^admission, ([a-z ]+), .*? s: (.*)", (checkout / f"docs/runs/{card}/host.txt").read_text())
    listed = load_cards(checkout)[card]
    expected = Expected(title=listed.title, device_pattern=listed.device_pattern, memory_gb=listed.memory_gb)
    verdicts = {title: judge(msgspec.json.decode(text, type=Found), expected) for title, text in lines}
    assert (verdicts["first"].rejection, verdicts["first"].findings) == (None, [])
    assert "has a neighbour" in verdicts["neighbour"].rejection
    assert "does not compute" in verdicts["wrong word"].rejection
