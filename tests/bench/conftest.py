import pytest

from gpubench.errors import GpubenchError
from gpubench.infra.config import names, settings, tools
from gpubench.infra.rental import rentals, renting, store
from tests.bench.helpers import kill_processes_of, make_project


@pytest.fixture
def desk(tmp_path, home, monkeypatch):
    """A project folder, as `gpubench init` makes it."""
    try:
        tools.find("pulumi"), tools.find("sshd")
    except GpubenchError as error:
        pytest.skip(str(error))
    monkeypatch.chdir(folder := make_project(tmp_path / "my projéct"))
    yield folder
    kill_processes_of(home)


@pytest.fixture
def rent(desk):
    """Brings a stack up without Pulumi, which collecting never calls."""

    def up(stack="local", **overrides):
        lease = store.create(names.new_tag(stack), stack, desk)
        renting.configure(lease, desk, settings.load(desk, stack, overrides))
        return rentals.Rental(lease, renting.rent(lease, print, lambda: False))

    return up
