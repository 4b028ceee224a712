import pytest

from tests.bench.helpers import commit, fab, records, write_pack
from tests.infra.rental import bad_hosts

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(5))
def test_a_run_among_bad_hosts_measures_on_a_good_one_within_its_budget(seed, tmp_path):
    *_, problems = bad_hosts.rehearse(seed, tmp_path)
    assert not problems


def test_a_card_without_a_file_is_rehearsed_to_a_verdict(vast, project):
    write_pack(project / "mine")
    commit(project)
    write_pack(project / "mine", run="echo 30 widgets/s")
    files, vast.flaws = sorted(project.glob("stacks/*")), ["cuda"]
    gate = "--against", "HEAD", "--fail-if-slower", "3%"
    assert "slower" in fab(project, "run", "--stacks", "H200:2", "--pack", "mine", "--yes", *gate, code=3)
    assert {(run.rental["pod_id"], run.rental["gpu_count"]) for run in records(project)} == {(vast.ledger[1].id, 2)}
    assert (sorted(project.glob("stacks/*")), vast.billing()) == (files, [])
