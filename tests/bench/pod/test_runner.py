from types import SimpleNamespace

from gpubench.bench.pod.runner import Runner


def test_a_secret_in_a_files_name_or_in_utf_16_is_warned_of(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINE", secret := "not-a-real-value")
    (tmp_path / f"log-{secret}.txt").touch()
    (tmp_path / "wide.txt").write_text(secret, "utf-16")
    (tmp_path / "clean.txt").write_text("nothing")
    runner = Runner.__new__(Runner)
    runner.job, runner.secrets = SimpleNamespace(out=tmp_path), {"MINE": secret}
    runner._name_leaks()
    named, wide = capsys.readouterr().out.splitlines()
    assert "MINE into the name of log-***.txt" in named
    assert "MINE into wide.txt" in wide
