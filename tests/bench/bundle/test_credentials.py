import random
import string

import pytest

from gpubench.bench.bundle import credentials, workload
from gpubench.errors import GpubenchError
from gpubench.harness.spec.request import Request
from gpubench.infra.clouds.runpod import RunPod
from gpubench.infra.config import names
from gpubench.infra.rental import store
from gpubench.infra.rental.state import Attempt
from tests.bench.bundle.building import build, contents
from tests.bench.helpers import write, write_pack


def token(length, alphabet=string.ascii_letters + string.digits):
    """Made as the test runs, so that this file holds none."""
    return "".join(random.Random(length).choices(alphabet, k=length))


HF, HEX = f"hf_{token(34)}", "0123456789abcdef"


def test_credentials_stay_here_and_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubench.bench.bundle.contents.BATCH_BYTES", 100_000)
    credentials.load_ahead()
    pack = write_pack(tmp_path / "mine")
    named = [".env", "sub/.ENV.local", "prod.env", "tls.pem", "id_ed25519", ".ssh/config", "kaggle.json", "_netrc"]
    held = {
        "deploy": "-----BEGIN OPENSSH PRIVATE" + " KEY-----\r\nb3BlbnNzaA==\n",
        "rent.py": f'runpod.api_key = "rpa_{token(46)}"',
        "rent.yaml": f"runpod_api_key: rpa_{token(30)}",
        "notes.txt": f"my token\nis {HF}",
        "sync.sh": f"export AWS_SECRET_ACCESS_KEY={token(40)}",
        "bot.py": f"SLACK = 'xoxb-{token(12, string.digits)}-{token(13, string.digits)}-{token(24)}'",
        "late.bin": "\0" * (credentials.WINDOW_BYTES - 10) + HF,
    }
    innocent = {
        ".env.example": "HF_TOKEN=hf_" + "x" * 34,
        ".docker/Dockerfile": "",
        "environment.cu": f"// sha256 {token(64, HEX)}\nhf_hub_download(token=os.environ['HF_TOKEN'])",
        "credentials/api.py": "MAX_TOKENS=512\napi_key = read_key()",
    }
    write(pack, dict.fromkeys([*named, ".pgpass", ".docker/config.json"], "") | held | innocent)
    write(tmp_path, {".aws/config": "secret"})
    (pack / "harmless").symlink_to(tmp_path / ".aws" / "config")
    with workload.prepared(Request(pack=str(pack)), tmp_path) as work:
        assert set(contents(work.bundle)) == {"pack.toml", *innocent}
        assert len(work.bundle.left_out) == len(named) + len(held) + 3
        assert f"Left out: {pack}/notes.txt seems to hold a Hugging Face token on line 2." in work.notices()

    sent = contents(build(tmp_path, pack=pack, include=("*.pem", "notes.txt", ".ssh")))
    assert set(sent) == {"pack.toml", *innocent, "tls.pem", "notes.txt", ".ssh/config"}
    with pytest.raises(GpubenchError, match=r"cannot send .*rent\.py: it holds a cloud account's key"):
        build(tmp_path, pack=pack, include=("rent.py",))
    with pytest.raises(GpubenchError, match="names no file"):
        build(tmp_path, pack=pack, include=("typo*",))


def test_every_key_that_this_machine_knows_stays_here_even_in_a_file_that_was_cleared_before(
    tmp_path, home, monkeypatch
):
    monkeypatch.setattr("gpubench.bench.bundle.contents.SETTLED_NS", 0)
    in_shell, in_file, in_lease = (token(length, HEX) for length in (62, 63, 64))
    pack = write_pack(tmp_path / "mine")
    write(pack, {"a": in_shell, "b": f"é = '{in_file}'", "c": f"K=${{K:-{in_lease}}}", "d": "open sesame", "e": HEX})
    assert len(contents(build(tmp_path, pack=pack))) == 6

    with monkeypatch.context() as other_shell:
        other_shell.setenv("RUNPOD_API_KEY", in_lease)
        attempt = Attempt(key="", name="", cloud="runpod", key_id=RunPod().key_id, created=0, deadline=0)
    lease = store.create(names.new_tag("h100"), "h100", tmp_path)
    lease.set(attempts=[attempt])
    monkeypatch.setenv("VAST_API_KEY", in_shell)
    monkeypatch.setenv("PHRASE", "open sesame")
    write(home, {".vast_api_key": in_file})
    assert set(contents(build(tmp_path, pack=pack, secret=("PHRASE",)))) == {"pack.toml", "e"}
    for key in (in_shell, in_file, in_lease):
        monkeypatch.setenv("PHRASE", key)
        for flags in ({"set": (f"X={key}",)}, {"env": ("PHRASE",)}, {"secret": ("PHRASE",)}):
            with pytest.raises(GpubenchError, match="account's key") as refusal:
                build(tmp_path, pack=pack, **flags)
            assert key not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("export RUNPOD_API_KEY=rpa_0123456789abcdef", True),
        ('os.environ["VAST_API_KEY"] = "0123456789abcdef"', True),
        ('{"GPUBENCH_UPLOAD_KEY": "0123456789-abcdef"}', True),
        ("ENV VAST_API_KEY 0123456789abcdef", True),
        ("K=${RUNPOD_API_KEY:-rpa_0123456789abcdef}", True),
        ("export RUNPOD_API_KEY=your_api_key_here", False),
        ("export RUNPOD_API_KEY=$KEY_OF_ACCOUNT_2", False),
        ("VAST_API_KEY = read_from_s3_bucket()", False),
        ("RC5_KEY=0123456789abcdef", False),
    ],
)
def test_a_key_that_nothing_here_knows_is_told_by_its_variable(line, secret):
    assert credentials.AccountKeys().are_in(line.encode()) == secret


def test_a_flag_that_is_a_credential_becomes_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "open sesame")
    flags = {"set": (f"X={HF}", "MAX_TOKENS=512"), "env": ("DB_PASSWORD", "A=1")}
    with workload.prepared(Request(pack=str(write_pack(tmp_path / "mine")), **flags), tmp_path) as work:
        assert work.secrets == {"X": HF, "DB_PASSWORD": "open sesame"}
        assert work.bundle.argv[1:] == ["--set=MAX_TOKENS=512", "--env=A=1", "--secret=X", "--secret=DB_PASSWORD"]
        assert HF not in repr(work)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"secret": ("ABSENT",)}, "ABSENT is not set"),
        ({"secret": (HF,)}, "was given a value"),
        ({"secret": ("SHORT",)}, "too short to mask"),
        ({"secret": ("RUNPOD_API_KEY",)}, "even as a secret"),
        ({"env": (f"X={HF}", f"X={HF}1")}, "given twice"),
        ({"command": ("login", f"--token={HF}")}, "holds a credential"),
        ({"command": ("DB_PASSWORD=hunter22 ./main",)}, "--secret DB_PASSWORD"),
        ({"command": ("train", "--api-key", "hunter22")}, "--secret API_KEY"),
        ({"command": ("train --password='hunter22' && ls",)}, "--secret PASSWORD"),
        ({"command": ("train", "hub.hf_token=hunter22")}, "--secret HF_TOKEN"),
        ({"command": ("login", "open sesame"), "secret": ("PHRASE",)}, "--secret PHRASE"),
    ],
)
def test_a_secret_that_cannot_be_kept_is_refused_and_not_repeated(tmp_path, monkeypatch, flags, complaint):
    monkeypatch.setenv("SHORT", "1")
    monkeypatch.setenv("PHRASE", "open sesame")
    with pytest.raises(GpubenchError, match=complaint) as refusal:
        build(tmp_path, **{"command": ("true",), "folder": tmp_path} | flags)
    assert not any(value in str(refusal.value) for value in (HF, "hunter22", "sesame"))


def test_an_option_that_only_looks_like_a_credential_is_let_through(tmp_path):
    line = "run --max-tokens 1024k000 --pad-token extra_id_0 --token $T --secret keys/a1b2c3d4 --use-auth-token True"
    assert build(tmp_path, command=(line,), folder=tmp_path)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_credential_in_utf_16_stays_here(tmp_path, monkeypatch, encoding):
    pack = write_pack(tmp_path / "mine")
    monkeypatch.setenv("MINE", token(20))
    held = {"a.txt": f"\u4ee4\u724c{HF}", "b.txt": f"rpa_{token(46)}\r\n", "c.txt": f"remember {token(20)}"}
    for name, text in (held | {"notes.txt": "nothing to hide here\r\n"}).items():
        (pack / name).write_bytes(b"first line\n" + text.encode(encoding))
    with workload.prepared(Request(pack=str(pack), secret=("MINE",)), tmp_path) as work:
        assert {name.rpartition("/")[2] for name in work.bundle.left_out} == set(held)
