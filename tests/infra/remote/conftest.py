import pytest

from gpubench.errors import GpubenchError
from gpubench.infra.config import tools
from gpubench.infra.remote import ssh
from tests.infra.remote.server import serving


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    try:
        tools.find("sshd")
    except GpubenchError as error:
        pytest.skip(str(error))
    with serving(tmp_path_factory.mktemp("server")) as source:
        yield source


@pytest.fixture(scope="module")
def connection(server):
    with ssh.connect(server.login) as connection:
        yield connection


@pytest.fixture
def source(server, tmp_path):
    (tmp_path / "pod's").mkdir()
    return server._replace(root=str(tmp_path / "pod's"))
