"""Where each source goes in the bundle: ours under gpubench/, and the user's under user/, lying as they do here."""

import dataclasses
import hashlib
import os
from functools import partial
from pathlib import Path

from msgspec import structs

from gpubench import errors
from gpubench.bench.bundle import git, sources
from gpubench.bench.bundle.dependencies import NO_SETUP, Placed
from gpubench.bench.bundle.sources import Selection
from gpubench.errors import GpubenchError
from gpubench.harness.spec.manifest import read_manifest
from gpubench.harness.spec.request import PACKS, Pack, Plan, Request

PACKAGE = Path(errors.__file__).resolve().parent
HARNESS = (PACKAGE / "harness").resolve()

# With --against, a checkout's are taken from the other commit.
MEASURING = {
    "gpubench/harness": HARNESS,
    "gpubench/packs": PACKS,
    "harness/__init__.py": HARNESS / "__init__.py",
    "harness/__main__.py": HARNESS / "__main__.py",
}


class Layout:
    def __init__(self, request: Request, plan: Plan, ref: str | None, scratch: Path) -> None:
        """From the working tree, or from the commit `ref`."""
        self.request, self.plan = request, plan
        packs = list({pack.folder: pack for pack in plan.packs.values()}.values())
        self.home = next((pack for pack in packs if not pack.built_in), packs[0])  # whose commit is recorded
        self.export = git.Export(ref, self.home.folder, scratch) if ref else None
        self.packs = [self._at_ref(pack) for pack in packs]
        self.own = [pack for pack in self.packs if not pack.built_in]
        for pack in self.own:
            _check_root(pack)
        self.suite = plan.suite_file if plan.suite_file and not plan.suite_file.is_relative_to(PACKS) else None
        if self.suite:
            _check_paths(self.suite, plan)
        self.candidate = _full(request.candidate) if request.candidate else None
        if self.candidate:
            _check_not_home("--candidate", self.candidate)
        self.roots = sorted({pack.root for pack in self.own})
        paths = [*self.roots, *filter(None, (self.suite, self.candidate))]
        self.base = Path(os.path.commonpath([path.parent for path in paths] or [Path("/")]))
        self.ignored = False  # whether git ignores the workload itself

    @property
    def tree(self) -> str:
        """The name of its working tree on a pod, which all its versions share but the baseline's."""
        folders = os.fsencode("\0".join(map(str, (self.base, *self.roots))))
        return hashlib.sha256(folders).hexdigest()[:12] + ("-baseline" if self.export else "")

    def name(self, path: Path) -> str:
        return Path("user", path.relative_to(self.base)).as_posix()

    def named(self) -> list[Path]:
        """What the run cannot start without. It goes even if git ignores it."""
        packs = [self._entry(pack) for pack in self.own if pack.origin != "command"]
        return [*packs, *filter(None, (self.suite, self.candidate))]

    def select(self, results: Path, output: Path | None) -> Selection:
        selection = Selection(results)
        for path in PACKAGE.glob("*.py"):
            selection.add(path, f"gpubench/{path.name}", sources.everything, follow=True)
        for name, path in MEASURING.items():
            selection.add(self._place(path), name, sources.everything, follow=True)
        for root in self.roots:
            self._add(selection, root, ignored=not self.export and git.ignores(root))
        for path in self.named():
            if not selection.has(self.name(path)):
                inside = any(map(path.is_relative_to, self.roots))
                folder = path.parent if path.name == "pack.toml" else path
                self._add(selection, folder, ignored=inside or git.ignores(folder))
        for pattern in self.request.include:
            self._include(selection, pattern)
        if self.export and self.export.escaping and self._follows_links:
            link = self.export.escaping[0].name
            raise GpubenchError(f"--against: in {self.export.ref}, {link} is a link that leads out of the repository.")
        selection.files = {name: file for name, file in selection.files.items() if file.path != str(output)}
        selection.check_size()
        return selection

    def on_pod(self) -> Request:
        """With paths as they are inside the bundle."""
        request, pack = structs.replace(self.request, include=()), self.packs[0]
        if self.plan.suite_file:
            return structs.replace(request, suite=self.name(self.suite) if self.suite else self.plan.suite_file.stem)
        if pack.origin == "manifest":
            return structs.replace(request, pack=pack.folder.name if pack.built_in else self.name(pack.folder))
        request = structs.replace(request, root=self.name(pack.root))
        if pack.origin == "command":
            setup = None if request.setup == NO_SETUP else request.setup
            return structs.replace(request, folder=self.name(pack.folder), setup=setup)
        candidate = self.name(self.candidate) if self.candidate else None
        return structs.replace(request, pack=self.name(self._entry(pack)), candidate=candidate)

    def placed(self) -> list[Placed]:
        def one(pack: Pack) -> Placed:
            if pack.built_in:
                return Placed(pack.manifest, f"gpubench/packs/{pack.folder.name}", "gpubench/packs", None)
            line = pack.manifest.command.run if pack.manifest.command else self._entry(pack).name
            declared = None if pack.origin == "manifest" or self.request.setup == NO_SETUP else line
            return Placed(pack.manifest, self.name(pack.folder), self.name(pack.root), declared)

        return list(map(one, self.packs))

    def version(self) -> tuple[str | None, bool | None]:
        if self.export:
            return self.export.commit, False
        return git.version(self.home.folder)

    @property
    def _follows_links(self) -> bool:
        """A repository was not put together to be uploaded, and a link in it may lead to anything of the user's."""
        return self.home.origin == "manifest"

    def _entry(self, pack: Pack) -> Path:
        if pack.origin == "ops":
            return _full(self.request.pack or "")
        return pack.folder / "pack.toml" if pack.origin == "manifest" else pack.folder

    def _place(self, path: Path) -> Path:
        return self.export.place(path) if self.export else path

    def _at_ref(self, pack: Pack) -> Pack:
        if not self.export:
            return pack
        entry = self._entry(pack)
        if not self.export.holds(entry):
            if pack is self.home:
                raise GpubenchError(
                    f"--against: {entry} is not in {self.export.ref}, so there is no older version to measure."
                )
            return pack
        if pack.origin != "manifest":
            return pack
        try:
            return dataclasses.replace(pack, manifest=read_manifest(self._place(pack.folder) / "pack.toml"))
        except GpubenchError as error:
            text = str(error).replace(f"{self.export.tree}/", "")
            raise GpubenchError(f"--against: in {self.export.ref}, {text}") from None

    def _add(self, selection: Selection, path: Path, ignored: bool) -> None:
        place = self._place(path)
        self.ignored |= ignored and self.home.folder.is_relative_to(path)
        lister = sources.everything if place != path else partial(sources.not_ignored, wanted=ignored)
        selection.add(place, self.name(path), lister, self._follows_links)

    def _include(self, selection: Selection, pattern: str) -> None:
        """From today's tree, even for a baseline, whose own version of a file stands."""
        places = list(dict.fromkeys([Path.cwd(), *(pack.folder for pack in self.own), *self.roots]))
        for path in sources.matching(pattern, places, self.roots):
            selection.add(path, self.name(path), sources.everything, follow=True, included=True)
            if (older := self._place(path)) != path:
                selection.add(older, self.name(path), sources.everything, follow=True, included=True)


def _full(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _check_not_home(subject: str, folder: Path) -> None:
    if Path.home().resolve().is_relative_to(folder):
        raise GpubenchError(
            f"{subject} would upload {folder}, which holds all of your home folder. Give it a folder of its own."
        )


def _check_root(pack: Pack) -> None:
    _check_not_home(pack.name, pack.root)
    if not pack.folder.is_relative_to(pack.root) or Path(pack.manifest.root).is_absolute():
        raise GpubenchError(
            f"{pack.folder / 'pack.toml'}: `root` must lead up from the pack's folder, as '../..' does."
        )


def _check_paths(suite: Path, plan: Plan) -> None:
    for name, pack in plan.packs.items():
        path = suite.parent / name
        through_link = path.resolve() != Path(os.path.normpath(path))
        if not pack.built_in and (Path(name).expanduser().is_absolute() or through_link):
            relative = os.path.relpath(pack.folder, suite.parent)
            raise GpubenchError(f"{suite}: a pod cannot follow the path {name!r}. Write it as {relative!r}.")
