import pytest

from gpubench.errors import GpubenchError
from tests.bench.bundle.building import build
from tests.bench.helpers import git, write, write_pack

PROJECT = """\
[project]
name = "mine"
dependencies = ["numpy >= 1"]
optional-dependencies = { test = ["pytest", "hypothesis"], docs = ["sphinx"] }
"""
BUILDABLE = f"{PROJECT}[build-system]\nrequires = ['setuptools']\n"
SCRIPT = "# /// script\r\n# requires-python = '>=3.12'\r\n# dependencies = [\r\n#   'rich',\r\n# ]\r\n# ///\r\n"


@pytest.fixture
def needs(tmp_path):
    """Writes some files, and gives what a command in the repository's `sub` then needs."""
    repo = tmp_path / "mine"
    write(repo, {"sub/a.py": ""})
    git(repo, "init")

    def after(files, command="python a.py", **flags):
        write(repo, files)
        return build(tmp_path, command=(command,), folder=repo / "sub", **flags).needs

    return after


def test_the_nearest_declaration_is_the_one_installed(needs):
    assert needs({"pyproject.toml": "[tool.ruff]"}).pip == []
    assert needs({"pyproject.toml": PROJECT}).pip == ["numpy >= 1"]
    assert needs({}, "make && A=1 python -m pytest -q sphinx").pip == ["numpy >= 1", "pytest", "hypothesis"]
    found = needs({"pyproject.toml": BUILDABLE + "[dependency-groups]\ndev = ['ruff']", "requirements.txt": "scipy"})
    assert (found.folder, found.projects) == ("user/mine", ["-e", "."])
    assert found.pip == ["-r", "requirements.txt", "numpy >= 1", "ruff"]
    found = needs({"sub/requirements.txt": "", "sub/requirements-dev.txt": "pytest"}, "pytest")
    assert (found.pip, found.projects) == (["-r", "requirements.txt", "-r", "requirements-dev.txt"], [])
    assert needs({}, setup="none").pip == []
    found = needs({"sub/a.py": SCRIPT})
    assert (found.pip, found.pythons[0]) == (["rich"], 12)


def test_an_environment_is_shared_exactly_while_the_dependencies_are_the_same(needs):
    setup = {"setup": "pip install -r ../more.txt"}
    first = needs({"requirements.txt": "-r in/base.txt", "in/base.txt": "-c pins.txt", "in/pins.txt": "a==1"})
    assert needs({"sub/a.py": "edited", "pyproject.toml": "[tool.ruff]"}).key == first.key
    keys = [first.key, needs({"in/pins.txt": "a==2"}).key]
    keys += [needs({"more.txt": "-r most.txt", "most.txt": pin}, **setup).key for pin in ("b==1", "b==2")]
    assert len(set(keys)) == 4


def test_a_project_is_built_again_only_when_an_edit_could_matter(needs):
    pure = needs({"pyproject.toml": BUILDABLE})
    assert needs({"k.cu": "1"}) == pure != needs({"new/__init__.py": ""})
    first = needs({"setup.py": ""})
    assert needs({"sub/a.py": "edited"}) == first
    second = needs({"k.cu": "2"})
    assert (second.key, second.sources != first.sources, second.build_with) == (first.key, True, [])
    assert needs({"setup.py": "from torch.utils import cpp_extension"}).build_with == ["setuptools", "torch"]


def test_a_need_for_pytorch_is_known_before_an_image_is_chosen(needs):
    assert not needs({"requirements.txt": "torchlight"}).torch
    assert needs({"requirements.txt": "TorchVision>=0.2"}).torch
    assert needs({"requirements.txt": "", "sub/a.py": "import torch"}).torch


def test_pip_takes_what_pip_takes(tmp_path):
    lines = ["-r", "req.txt", "..[fast]", "-i https://index.test/simple --prefer-binary", "a ; os_name == 'posix'"]
    pack = write_pack(tmp_path / "mine" / "pack", top=f'root = ".."\npip = {lines}\npip_cuda = ["b{{cuda}}", "c"]')
    write(tmp_path / "mine", {"pyproject.toml": BUILDABLE})
    (pack / "req.txt").write_bytes(
        "x==1 \\\r\n  --hash=sha256:00  # pinned\r\ngit+https://h.test/y\r\n".encode("utf-16")
    )
    found = build(tmp_path, pack=pack).needs
    assert found.pip == ["--requirement", "./req.txt", "--index-url", "https://index.test/simple", lines[-1]]
    assert (found.projects, found.indexes, found.pip_cuda) == (["..[fast]"], ["--index-url"], [["b{cuda}"], ["c"]])


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"requirements.txt": "numpy\ntorch=2.1"}, r"requirements\.txt, line 2: 'torch=2\.1' is not a requirement"),
        ({"requirements.txt": "-r base.txt"}, r"line 1 names base\.txt, which would not reach the pod: it is missing"),
        ({"requirements.txt": "a @ file:///elsewhere/a"}, "no wheel or Python project among the files"),
        ({"requirements.txt": "-e ../elsewhere"}, "no wheel or Python project among the files"),
        ({"requirements.txt": "--nonsense"}, "the option --nonsense"),
        ({"requirements.txt": "-i https://me:" + "Zx81kqPw@index.corp.io/simple"}, "seems to hold a credential"),
        ({"pyproject.toml": "[project"}, r"pyproject\.toml: Expected"),
        ({"pyproject.toml": "[project]\ndependencies = 'numpy'"}, "must be a list of strings"),
        ({"pyproject.toml": "[project]\nrequires-python = '<3.9'"}, r"needs 3\.10 or later"),
        ({"sub/a.py": "# /// script\n# dependencies = [\n# ///\n"}, r"a\.py: "),
    ],
)
def test_a_declaration_that_cannot_be_read_is_refused_here(needs, files, complaint):
    with pytest.raises(GpubenchError, match=complaint):
        needs(files)
