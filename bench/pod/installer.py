"""Filling an environment with uv: the user's packages first, then those of ours that are still missing."""

import ast
import importlib.util
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import Distribution
from pathlib import Path

from gpubench.bench.pod import libraries, machine, overlay
from gpubench.bench.pod.needs import Needs
from gpubench.errors import GpubenchError
from gpubench.text import Say

# Gigabytes, and built for each other and for the image's CUDA.
KEPT = ("torch", "torchvision", "torchaudio", "triton")
PIP_SETTINGS = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "proxy": "ALL_PROXY",
    "cert": "SSL_CERT_FILE",
}
UNSATISFIABLE = "No solution found"


class Installer:
    def __init__(self, root: Path, needs: Needs, tree: Path, env: dict[str, str], say: Say) -> None:
        self.root, self.needs, self.env, self.say = root, needs, needs.env | env, say
        self.folder, self.start = root / "envs" / needs.key, tree / needs.folder
        self.on_image = not needs.pythons or sys.version_info.minor in needs.pythons
        self.image = overlay.packages_in(sys.path) if self.on_image else {}

    def create(self) -> None:
        needs = self.needs
        if not (self.root / "venv").exists():  # for uv, and a Python that the download can always find
            overlay.overlay(self.root / "venv")
        if self.on_image:
            overlay.overlay(self.folder)
        else:
            self._fetch_python(needs.pythons[0])
        if needs.build_with:
            self._install_users(needs.build_with)
        if self._lacks([*needs.pip, *needs.projects]):
            self.install()
        # Nothing that is added later may displace the user's packages, or PyTorch.
        settled = self._as_installed({*self._own(), *KEPT})
        self._install_ours(settled)
        vendors = needs.pip_cuda if libraries.has_cuda() else needs.pip_rocm if machine.has_rocm() else []
        self._install_optional([words for words in vendors if self._lacks(words)], settled)
        overlay.add_launchers(self.folder, self.image)

    def install(self) -> None:
        """The user's packages. uv builds a project that is named on its command line afresh."""
        # uv leaves the bytecode of single modules, which Python trusts if the size and the second are the same.
        shutil.rmtree(overlay.site_packages(self.folder) / "__pycache__", ignore_errors=True)
        isolation = ["--no-build-isolation"] if self.needs.build_with else []
        self._install_users([*self.needs.pip, *self.needs.projects], *isolation)

    def add(self, name: str) -> None:
        """One more of our libraries, which only some rows need."""
        if not self.version(name):
            settled = self._as_installed({*self._own(), *KEPT})
            self._install_optional([[name]], settled + libraries.pins([name]))

    def version(self, name: str) -> str | None:
        package = (self.image | self._own()).get(overlay.normal(name))
        return package.version if package else None

    def _own(self) -> dict[str, Distribution]:
        return overlay.packages_in([str(overlay.site_packages(self.folder))])

    def _as_installed(self, names: Iterable[str]) -> list[str]:
        versions = {name: self.version(name) for name in sorted(names)}
        return [f"{name}=={version}" for name, version in versions.items() if version]

    def _lacks(self, words: list[str]) -> bool:
        """Only uv can tell for more than a plain name."""
        return not all(re.fullmatch(r"\w[\w.-]*", word) and self.version(word) for word in words)

    def _fetch_python(self, minor: int) -> None:
        self.say(
            f"The project does not take Python 3.{sys.version_info.minor}, so it gets 3.{minor}, with no packages."
        )
        command = [self._uv, "venv", "--quiet", "--no-project", "--seed", f"--python=3.{minor}", str(self.folder)]
        if why := machine.failure(command, self._uv_env([])):
            raise GpubenchError(f"uv could not get Python 3.{minor}. Choose an image that has it.\n{why}")

    def _install_users(self, words: list[str], *options: str) -> None:
        self.say(f"Installing {self._shown(words)}.")
        kept = self._as_installed(set(KEPT) - self._own().keys())
        attempt = partial(self._failure, indexes=self.needs.indexes)
        why = attempt([*options, *words], kept)
        if why and kept and UNSATISFIABLE in why and not (why := attempt([*options, *words, "--dry-run"], [])):
            self.say(f"These do not take the image's {', '.join(kept)}, so other versions are fetched.")
            why = attempt([*options, *words], [])
        if why:
            raise GpubenchError(f"Could not install {self._shown(words)}:\n{why}")

    def _install_ours(self, settled: list[str]) -> None:
        required, optional = libraries.missing(self.version)
        if not (names := required + optional):
            return
        self.say(f"Installing {', '.join(names)}.")
        tested = settled + libraries.pins(names)
        if not self._failure(names, tested):
            return
        if required and self._failure(required, tested):
            if why := self._failure(required, settled):
                raise GpubenchError(f"Could not install {', '.join(required)}:\n{why}")
            self.say(
                "The tested versions of our libraries do not fit this Python or your packages, so uv chose others."
            )
        self._install_optional([[name] for name in optional], settled)

    def _install_optional(self, each: list[list[str]], settled: list[str]) -> None:
        for words in each:
            self.say(f"Installing {self._shown(words)}.")
            if why := self._failure(words, settled):
                self.say(f"Could not install {self._shown(words)}, so the rows that need it are skipped:\n{why}")

    def _shown(self, words: list[str]) -> str:
        text = re.sub(r"(^|, )(-r|--requirement|-e), ", r"\1", ", ".join(self._filled(words)))
        text = re.sub(r"(^|, )\.(?=$|[,[])", r"\1the project", re.sub(r"(--[\w-]+-(url|links)), ", r"\1 ", text))
        return text if len(text) < 300 else f"{text[:300].rpartition(', ')[0]} and more"

    def _filled(self, words: list[str]) -> list[str]:
        major = str(libraries.cuda_major(self.version)) if any("{cuda}" in word for word in words) else ""
        return [word.replace("{cuda}", major) for word in words]

    def _failure(self, words: list[str], constraints: list[str], indexes: Sequence[str] = ()) -> str | None:
        (self.folder / "constraints.txt").write_text("\n".join(constraints) + "\n", encoding="utf-8")
        command = [self._uv, "pip", "install", "--quiet", f"--python={self.folder / 'bin' / 'python'}"]
        command += ["--constraint", (self.folder / "constraints.txt").as_uri(), *self._filled(words)]
        if self._pip_settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            command.append("--no-index")
        env = self._uv_env(indexes)
        with overlay.seen_by_uv(self.folder, self.image):
            return machine.failure(command, env, self.start)

    def _uv_env(self, indexes: Sequence[str]) -> dict[str, str]:
        """uv is to find packages where pip would."""
        env = {"UV_SYSTEM_CERTS": "1", "UV_NATIVE_TLS": "1", "UV_INDEX_STRATEGY": "unsafe-best-match", "NO_COLOR": "1"}
        env |= {
            PIP_SETTINGS[name]: value for name, value in self._pip_settings.items() if name in PIP_SETTINGS and value
        }
        if "UV_FIND_LINKS" in env:
            env["UV_FIND_LINKS"] = ",".join(env["UV_FIND_LINKS"].split())
        if "--index-url" in indexes:
            env.pop("UV_INDEX_URL", None)  # it would overrule a requirements file's
        # PyPI's PyTorch is built for the newest CUDA, which an older driver cannot run.
        chosen = "torch" in self.image or "UV_INDEX_URL" in env or indexes
        if not chosen and (libraries.has_cuda() or machine.has_rocm()):
            env["UV_TORCH_BACKEND"] = "auto"
        return env | self.env

    @cached_property
    def _pip_settings(self) -> dict[str, str]:
        """From pip's files and variables. The later sections overrule the earlier."""
        listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], env=self.env, capture_output=True)
        pairs = dict(line.partition("=")[::2] for line in listed.stdout.decode(errors="replace").splitlines())
        found: dict[str, str] = {}
        for section in ("global.", "install.", ":env:."):
            for key, value in pairs.items():
                with suppress(ValueError, SyntaxError):
                    found |= {key.removeprefix(section): ast.literal_eval(value)} if key.startswith(section) else {}
        return found

    @cached_property
    def _uv(self) -> str:
        tools = self.root / "venv" / "bin"
        for path in (str(tools), str(Path(sys.executable).parent), None):
            if found := shutil.which("uv", path=path):
                return found
        python = str(tools / "python")
        if not importlib.util.find_spec("pip") and (why := machine.failure([python, "-m", "ensurepip"])):
            raise GpubenchError(f"{sys.executable} has no pip. Install python3-pip on the pod.\n{why}")
        pip = [python, "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check", "--no-compile"]
        if why := machine.failure([*pip, "--ignore-installed", "--retries=2", *libraries.pins(["uv"])], self.env):
            raise GpubenchError(f"pip could not install uv, which installs the rest:\n{why}")
        return str(tools / "uv")
