import pytest

from gpubench.infra import clouds
from gpubench.infra.clouds.base import BadKey, NoKey

runpod_key, vast_key = (clouds.vendor(name).keys.find for name in ("runpod", "vast"))


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


@pytest.mark.parametrize("text", ["rpa_A1", "rpa_A1\n", " rpa_A1\r\n", "\ufeffrpa_A1", '"rpa_A1"'])
def test_a_key_as_it_is_pasted(monkeypatch, home, text):
    path = save(home / ".config/vastai/vast_api_key", text.encode())
    assert vast_key() == ("rpa_A1", path)
    monkeypatch.setenv("VAST_API_KEY", text)
    assert vast_key() == ("rpa_A1", "VAST_API_KEY")


@pytest.mark.parametrize(
    "text", ['[default]\napi_key = "k1"\n', "apikey = 'k1'\napiurl = 'x'\n", '\ufeffapiKey = "k1"\r\n[default]\r\n']
)
def test_the_files_of_runpods_sdk_and_of_runpodctl(home, monkeypatch, text):
    monkeypatch.setenv("RUNPOD_API_KEY", " ")
    path = save(home / ".runpod/config.toml", text.encode())
    assert runpod_key() == ("k1", path)


def test_vasts_files_in_their_order(home, monkeypatch):
    save(home / ".vast_api_key", b"old")
    assert vast_key()[0] == "old"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "elsewhere"))
    save(home / "elsewhere/vastai/vast_api_key", b"new")
    assert vast_key()[0] == "new"


def test_no_key_names_both_places():
    with pytest.raises(NoKey, match=r"RUNPOD_API_KEY.*config\.toml"):
        runpod_key()


@pytest.mark.parametrize("data", [b"SECRET\nSECRET", b"Bearer SECRET", "SECRET".encode("utf-16"), b"api_key = SECRET"])
@pytest.mark.parametrize(("read", "name"), [(vast_key, ".vast_api_key"), (runpod_key, ".runpod/config.toml")])
def test_a_damaged_key_is_refused_without_being_shown(home, read, name, data):
    path = save(home / name, data)
    with pytest.raises(BadKey, match=path) as caught:
        read()
    assert "SECRET" not in str(caught.value)


def test_every_key_in_every_place_is_known_though_one_is_used(home, monkeypatch):
    retired, pasted, wide = (f"{name}0123456789abcdef0123" for name in ("retired", "pasted", "wide"))
    monkeypatch.setenv("VAST_API_KEY", "in-use")
    monkeypatch.setenv("RUNPOD_API_KEY", f"Bearer {pasted}")
    save(home / ".config/vastai/vast_api_key", b"in-file\r\n")
    save(home / ".vast_api_key", wide.encode("utf-16"))
    config = f"apikey = 'ctl'\n# apikey = '{retired}'\n[default]\napi_key = 'sdk'\n[work]\napi_key = 'profile'\n"
    save(home / ".runpod/config.toml", config.encode())
    assert set(clouds.account_keys()) == {"in-use", "in-file", "ctl", "sdk", "profile", retired, pasted, wide}
    save(home / ".runpod/config.toml", f"api_key = {retired}".encode())
    assert retired in clouds.account_keys()
    assert clouds.key_variables() == ["RUNPOD_API_KEY", "VAST_API_KEY"]
