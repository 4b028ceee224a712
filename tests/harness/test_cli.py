import pytest

from gpubench.harness.cli import main


def test_a_flag_of_one_value_is_refused_when_given_twice(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--only", "raw", "--only", "sweep", "--out", str(tmp_path)])
    assert "--only is given twice" in capsys.readouterr().err
