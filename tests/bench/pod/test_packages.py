import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gpubench.bench.pod import libraries, machine, overlay, packages, vulkan
from gpubench.bench.pod.needs import Needs
from gpubench.bench.pod.tree import Tree
from gpubench.errors import GpubenchError
from tests.bench.helpers import write
from tests.bench.pod.wheels import project, wheel


class Pod:
    """Its image is a Python with a few packages of its own, and its only index a folder."""

    def __init__(self, folder, monkeypatch):
        self.root, self.index, self.said = folder / "my pod", folder / "index", []
        self.image = overlay.site_packages(overlay.overlay(folder / "image").parents[1])
        self.index.mkdir()
        self.tree = self.root / "tree"
        Tree(self.tree).marks.mkdir(parents=True)
        monkeypatch.setattr(sys, "path", [str(self.image), *sys.path])
        monkeypatch.setattr(overlay.site, "getsitepackages", lambda: [each for each in sys.path if "site-" in each])
        settings = {"no-index": "1", "find-links": str(self.index)}
        monkeypatch.setattr("gpubench.bench.pod.installer.Installer._pip_settings", settings)

    def has(self, *package):
        zipfile.ZipFile(wheel(self.image.parent, *package)).extractall(self.image)

    def prepare(self, key="a", **needs):
        self.said.clear()
        order = (self.root, Needs(key, **needs), Tree(self.tree), dict(os.environ), self.said.append)
        self.env, self.variables = packages.prepare(*order)

    def run(self, program, *words):
        return subprocess.check_output([self.env / "bin" / program, *words], text=True).strip()

    def versions(self, *names):
        return self.run("python", "-c", "; ".join(f"import {name}; print({name}.version)" for name in names)).split()

    def installed(self):
        return sorted(overlay.packages_in([str(overlay.site_packages(self.env))]))


@pytest.fixture
def pod(tmp_path, monkeypatch):
    return Pod(tmp_path, monkeypatch)


def test_the_images_packages_are_used_and_its_pytorch_is_kept_while_anything_fits_it(pod):
    pod.has("torch", "2.1a0+nv", ["absent-from-the-image"])
    pod.has("gadget", "1")
    pod.has("tester", "1")
    for package in (("torch", "3"), ("gadget", "2"), ("vision", "1", ["torch>=2.0"]), ("vision", "2", ["torch==3"])):
        wheel(pod.index, *package)

    pod.prepare("plain", pip=["torch", "numpy"])
    assert (pod.said, pod.installed()) == ([], [])

    write(pod.tree, {"requirements.txt": "vision\ngadget==2\ntester>=1\n"})
    pod.prepare("kept", pip=["-r", "requirements.txt"])
    assert (pod.said, pod.installed()) == (["Installing requirements.txt."], ["gadget", "vision"])
    assert pod.versions("torch", "vision", "gadget") == ["2.1a0+nv", "1", "2"]
    assert pod.run("tester", "gadget") == "2"  # the image's program sees this environment
    assert "version = '1'" in (pod.image / "gadget.py").read_text()

    pod.prepare("replaced", pip=["vision==2"])
    assert pod.versions("torch", "gadget") == ["3", "1"]
    assert "do not take the image's torch==2.1a0+nv" in pod.said[-1]

    pod.prepare("kept", pip=["-r", "requirements.txt"])
    assert (pod.said, pod.versions("torch", "gadget")) == ([], ["2.1a0+nv", "2"])


def test_a_project_is_built_again_for_new_sources_and_after_a_failure(pod):
    write(pod.tree, project("mine"))
    seen = []
    for text, sources in (("one", "1"), ("unseen", "1"), ("two", "2")):
        write(pod.tree, {"native.c": text})
        pod.prepare(projects=["-e", "."], sources=sources)
        os.utime(overlay.site_packages(pod.env) / "mine.py", (1, 1))  # as if every build fell in the same second
        seen += pod.versions("mine")
    assert seen == ["one", "one", "two"]
    for key in "ba":  # each may have left its build in the tree
        pod.prepare(key, projects=["-e", "."], sources="2")
        assert pod.said == ["Installing the project."]
    (pod.tree / "native.c").unlink()
    for _ in range(2):
        with pytest.raises(GpubenchError, match=r"(?s)Could not install the project:.*native\.c"):
            pod.prepare(projects=["-e", "."], sources="3")


def test_our_libraries_get_their_tested_version_and_nothing_displaces_the_users(pod, tmp_path, monkeypatch):
    for package in (("gadget", "1"), ("gadget", "2"), ("greedy", "1", ["gadget==1"]), ("lib12", "1")):
        wheel(pod.index, *package)
    (tmp_path / "constraints.txt").write_text("gadget==1\n")
    monkeypatch.setattr(libraries, "CONSTRAINTS", tmp_path / "constraints.txt")
    monkeypatch.setattr(libraries, "LIBRARIES", ["gadget"])
    monkeypatch.setattr(libraries, "PINNED", ["gadget"])
    monkeypatch.setattr(libraries, "cuda_major", lambda _: 12)
    monkeypatch.setattr(libraries, "has_cuda", lambda: False)
    monkeypatch.setattr(machine, "has_rocm", lambda: True)
    pod.has("rocm_bindings_hip", "1")
    pod.prepare()
    assert pod.versions("gadget") == ["1"]
    pod.prepare("b", pip=["gadget>=2"], pip_rocm=[["greedy"], ["lib{cuda}"]], pip_cuda=[["absent"]])
    assert (pod.versions("gadget"), pod.installed()) == (["2"], ["gadget", "lib12"])
    assert [line.split(",")[0] for line in pod.said if "skipped" in line] == ["Could not install greedy"]


def test_vulkan_is_installed_only_where_it_is_wanted_and_the_host_gives_its_driver(pod, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(vulkan, "WHEEL", "gadget")
    monkeypatch.setattr(vulkan, "find_library", lambda name: name if name in ("X11", "Xext", "atomic") else None)
    monkeypatch.setattr(vulkan.apt, "install", lambda names, say: asked.extend(names))
    monkeypatch.delenv("VK_ICD_FILENAMES", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    wheel(pod.index, "gadget", "1")
    pod.prepare(vulkan=True)
    (tmp_path / vulkan.NVIDIA_DRIVER).touch()
    pod.prepare()
    assert (asked, pod.installed(), pod.variables) == ([], [], {})

    pod.prepare(vulkan=True)
    assert (asked, pod.installed()) == (["libvulkan1", "libegl1"], ["gadget"])
    driver = json.loads(Path(pod.variables["VK_ICD_FILENAMES"]).read_text())
    assert driver["ICD"]["library_path"] == vulkan.NVIDIA_DRIVER
    pod.prepare(vulkan=True)
    assert pod.said == []

    monkeypatch.setattr(vulkan, "WHEEL", "absent")
    pod.prepare(vulkan=True)
    assert "the rows that need it are skipped" in pod.said[-1]
