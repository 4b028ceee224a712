import pytest

from gpubench.errors import GpubenchError
from gpubench.infra.config import tools
from tests.bench.helpers import kill_processes_of, make_project
from tests.infra.support import Stack


@pytest.fixture
def project(tmp_path, home, monkeypatch):
    """A project folder, as the current one."""
    try:
        tools.find("pulumi"), tools.find("sshd")
    except GpubenchError as error:
        pytest.skip(str(error))
    folder = make_project(tmp_path / "my projéct")
    monkeypatch.chdir(folder)
    yield folder
    kill_processes_of(home)


@pytest.fixture
def stack(project):
    """rtx5090, on whichever stand-ins the test has asked for."""
    return Stack(project, "rtx5090")


@pytest.fixture
def local(project):
    return Stack(project, "local")
