"""The lease on disk: a tag, its SSH keys, and every pod that was ever asked for under it.

The provider, the guard and the commands share it. `Lease.change` is its only writer.
"""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.infra import clock
from gpubench.infra.config import names, projects
from gpubench.infra.config.settings import Settings
from gpubench.infra.remote.ssh import Login
from gpubench.infra.rental import locks, migration, state
from gpubench.infra.rental.events import Accounted, Event, Forgotten
from gpubench.infra.rental.state import Attempt, Phase
from gpubench.text import Say

FORMAT = 2
MAX_NOTES = 20
LOCK_S = 20.0
ENDED_S = 7 * 24 * 3600  # as long as a pod can live
SPARE_BYTES = 4 << 20
OWN_STATE = "file://~/.gpubench/state"

Edit = Callable[["Lease"], None]


class Damaged(GpubenchError):
    """A lease's file cannot be understood."""


class Lease(msgspec.Struct, kw_only=True, dict=True):
    format: int = FORMAT
    revision: int = 0
    tag: str
    stack: str
    backend: str = ""  # stacks of one name in two of Pulumi's back ends are different stacks
    project: str = ""
    inode: int | None = None  # of the user's folder, which a rename keeps and a copy does not
    settings: Settings = Settings()
    card: dict[str, Any] | None = None
    skew_s: float = 0.0
    attempts: list[Attempt] = []
    budget_from: int = 0  # the first attempt of the latest `up`
    runs: dict[str, bool] = {}  # by stamp: whether it has ended and is downloaded
    lost: dict[str, str] = {}  # by stamp: what became of a run that its pod took with it
    refused_key: str | None = None  # the fingerprint of the guard's key, once the cloud has refused it
    closed: bool = False  # nothing more may be rented
    rebuilt: bool = False  # its file was lost, but not its SSH key
    forgotten: bool = False  # the user's word stands for a listing
    notes: list[str] = []  # what the guard did while nobody was looking
    failure: tuple[str, str] | None = None  # the kind and text of the error that ended the latest `up`

    def __post_init__(self) -> None:
        self.in_memory = False  # nothing is read or written
        self._unsaved: list[Edit] = []
        self._locked_out = False
        self._turn = threading.RLock()

    @property
    def folder(self) -> Path:
        return root() / self.tag

    @property
    def results(self) -> Path:
        return projects.results(Path(self.project)) / self.stack

    @property
    def rescued(self) -> Path:
        return home() / "rescued" / self.stack

    @property
    def billing(self) -> list[Attempt]:
        """Whatever has not been shown to be gone."""
        return [attempt for attempt in self.attempts if attempt.phase is not Phase.GONE]

    @property
    def current(self) -> Attempt | None:
        return next((attempt for attempt in reversed(self.attempts) if attempt.wanted), None)

    def latest(self, attempt: Attempt) -> Attempt:
        """An `Attempt` is a snapshot. This is the same pod as last read."""
        return next((each for each in self.attempts if each.key == attempt.key), attempt)

    def login(self, attempt: Attempt) -> Login:
        own_host = self.settings.host if attempt.cloud == "ssh" else None
        return Login(self.stack, self.folder, attempt.address, attempt.host_key, own_host)

    def now(self) -> float:
        """The time by the cloud's clock: this machine's may be an hour off."""
        return clock.now() + self.skew_s

    def spent_usd(self) -> float:
        return sum(attempt.cost_usd(self.now()) for attempt in self.attempts[self.budget_from :])

    def spent_besides_usd(self, attempt: Attempt) -> float:
        """On the hosts that failed to boot before this one."""
        return sum(each.cost_usd(self.now()) for each in self.attempts[self.budget_from :] if each.key != attempt.key)

    def belongs_to(self, project: Path) -> bool:
        if self.project == str(project):
            return True
        if self.inode is None:  # format 1 did not keep it
            return not Path(self.project).exists()
        return self.inode == _inode(project) != _inode(Path(self.project))

    def apply(self, attempt: Attempt, *events: Event, must_save: bool = False) -> Attempt:
        self.change(lambda lease: lease.advance(attempt, *events), must_save=must_save)
        return self.latest(attempt)

    def advance(self, attempt: Attempt, *events: Event) -> None:
        """For use inside `change`."""
        for event in events:
            self.attempts = [state.apply(each, event) if each.key == attempt.key else each for each in self.attempts]

    def add(self, attempt: Attempt) -> None:
        """For use inside `change`."""
        if all(each.key != attempt.key for each in self.attempts):
            self.attempts = [*self.attempts, attempt]

    def set(self, *, must_save: bool = False, **values: object) -> None:
        def edit(lease: Lease) -> None:
            for name, value in values.items():
                setattr(lease, name, value)

        self.change(edit, must_save=must_save)

    def claim(self, project: Path) -> None:
        """Follow the project's folder to where it is now."""
        if (self.project, self.inode) != (str(project), _inode(project)):
            self.set(project=str(project), inode=_inode(project))

    def note(self, text: str) -> None:
        line = f"{clock.moment(self.now())}: {text}"
        self.change(lambda lease: setattr(lease, "notes", [*lease.notes, line][-MAX_NOTES:]))

    def change(self, edit: Edit, *, must_save: bool = False) -> None:
        """Make the edit to the latest version, under the lease's lock, and write that.

        Trouble must stop a pod from being rented, but never from being ended. So without `must_save`, an edit that
        cannot be written holds in this process, and is written with the next. Not getting the lock is an error.
        """
        with self._turn, contextlib.ExitStack() as held:
            failure: OSError | locks.Busy | None = None
            try:
                if not self.in_memory:
                    held.enter_context(locks.held(self.folder / "lease.lock", 0 if self._locked_out else LOCK_S))
            except (OSError, locks.Busy) as error:
                failure = error
            self._locked_out = isinstance(failure, locks.Busy)
            sound = self.reload()
            if self.in_memory:
                return edit(self)
            before = msgspec.json.encode(self)
            edited = msgspec.json.decode(before, type=Lease)
            edit(edited)
            if sound and not self._unsaved and msgspec.json.encode(edited) == before and not self._locked_out:
                return None
            try:
                if failure:
                    raise failure
                edited._save(use_spare_room=not must_save)
                self._unsaved = []
            except (OSError, locks.Busy) as error:
                failure = error
                if must_save:
                    raise GpubenchError(f"Cannot record the lease in {self.folder}: {error}") from None
                self._unsaved.append(edit)
            self._become(edited)
            if isinstance(failure, locks.Busy):
                raise failure
            return None

    def reload(self) -> bool:
        """Take over other processes' changes. False if there is no file to read: memory is then the best record."""
        with self._turn:
            if self.in_memory:
                return True
            try:
                stored = _read(self.folder)
            except (OSError, GpubenchError) as error:
                if isinstance(error, FileNotFoundError) and (last := _last_version(self.tag)):
                    self._unsaved = []
                    self._become(last)
                self.closed |= isinstance(error, FileNotFoundError)
                self.in_memory = not isinstance(error, OSError | Damaged)  # a later release has taken it over
                return False
            if stored.revision != self.revision:
                for edit in self._unsaved:
                    edit(stored)
                self._become(stored)
            return True

    def unattached(self) -> "Lease":
        """A copy whose changes stay in memory."""
        copy = msgspec.json.decode(msgspec.json.encode(self), type=Lease)
        copy.in_memory = True
        return copy

    def keep_spare_room(self) -> None:
        """So that a disk which fills later can still take the record of the pod's end, and its last run."""
        with contextlib.suppress(OSError):
            if not (self.folder / "spare").exists():
                (self.folder / "spare").write_bytes(os.urandom(SPARE_BYTES))  # zeros may take no room

    def free_spare_room(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "spare").unlink()

    def _become(self, other: "Lease") -> None:
        for field in self.__struct_fields__:
            setattr(self, field, getattr(other, field))

    def _save(self, use_spare_room: bool = False) -> None:
        text = msgspec.json.encode(msgspec.structs.replace(self, revision=self.revision + 1))
        try:
            write_whole(self.folder / "lease.json", text, durable=True)
        except OSError:
            if not use_spare_room:
                raise
            self.free_spare_room()
            write_whole(self.folder / "lease.json", text, durable=True)
        self.revision += 1


def home() -> Path:
    return Path.home() / ".gpubench"


def root() -> Path:
    return home() / "leases"


def backend() -> str:
    """Empty for our own. Set-up spells that one out where Pulumi, which ignores HOME, would expand `~` otherwise."""
    url = os.environ.get("PULUMI_BACKEND_URL", "")
    return "" if url == f"file://{home()}/state?create_dir=true" else url


def has_own_state(project: Path) -> bool:
    """Whether Pulumi's state is this user's alone: neither the variable nor Pulumi.yaml names another back end."""
    return not backend() and OWN_STATE in (project / "Pulumi.yaml").read_text(encoding="utf-8-sig", errors="replace")


def blank(tag: str, stack: str, project: Path) -> Lease:
    """Not yet written."""
    return Lease(
        tag=names.checked_tag(tag), stack=stack, backend=backend(), project=str(project), inode=_inode(project)
    )


def create(tag: str, stack: str, project: Path, *, must_save: bool = True) -> Lease:
    lease = blank(tag, stack, project)
    shutil.rmtree(_ended() / tag, ignore_errors=True)
    with contextlib.suppress(OSError):  # the change meets the same trouble
        lease.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lease.set(closed=False, must_save=must_save)
    return lease


def load(tag: str) -> Lease | None:
    try:
        return _read(root() / names.checked_tag(tag))
    except FileNotFoundError:
        return None


def everything(say: Say | None = None) -> list[Lease]:
    """Every lease on this machine. A damaged one is named to `say`, and hides no other."""
    found, faults = _read_all()
    if say:
        for fault in faults.values():
            say(f"Warning: {fault}")
    return found


def of_stack(stack: str, project: Path | None = None) -> list[Lease]:
    """Only the project's own: by default, that of the current folder."""
    return [lease for lease in of_project(project) if lease.stack == stack]


def of_project(project: Path | None = None) -> list[Lease]:
    project = project or projects.find()
    return [lease for lease in everything() if lease.backend == backend() and lease.belongs_to(project)]


def damaged() -> dict[str, str]:
    """What is wrong with each lease that cannot be read, by the stack that its tag names."""
    _, faults = _read_all()
    return {names.stack_of(tag): fault for tag, fault in faults.items()}


def billing_stacks(say: Say | None = None) -> set[str]:
    """Those with a paid pod that has not been shown to be gone."""
    return {lease.stack for lease in everything(say) if any(not pod.free for pod in lease.billing)}


def remove(lease: Lease) -> None:
    """Once its pods are all gone. Its file is kept aside for a while, to tell that to the guard and to any command."""
    with contextlib.suppress(FileNotFoundError), locks.held(lease.folder / "lease.lock", LOCK_S):
        leaving = lease.folder
        with contextlib.suppress(OSError):
            _ended().mkdir(exist_ok=True)
            shutil.rmtree(_ended() / lease.tag, ignore_errors=True)
            leaving = lease.folder.rename(_ended() / lease.tag)
        for path in leaving.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != "lease.json" or leaving == lease.folder:
                path.unlink()
    for old in _ended().glob("*"):
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > ENDED_S:
                shutil.rmtree(old)


def _ended() -> Path:
    return home() / "ended"


def _last_version(tag: str) -> Lease | None:
    """Of a lease that was removed. A full disk may have kept the end of its pods out of the file."""
    try:
        lease = _read(_ended() / tag)
    except (OSError, GpubenchError):
        return None
    for attempt in lease.attempts:
        lease.advance(attempt, Forgotten(lease.now()), Accounted())
    lease.closed = True
    return lease


def _inode(project: Path) -> int | None:
    try:
        return projects.user_folder(project).stat().st_ino
    except OSError:
        return None


def _read_all() -> tuple[list[Lease], dict[str, str]]:
    """The leases, and by tag what is wrong with the rest."""
    found, faults = [], {}
    for path in sorted(root().glob("*/lease.json")):
        try:
            found.append(_read(path.parent))
        except FileNotFoundError:
            continue
        except (OSError, GpubenchError) as error:
            faults[path.parent.name] = str(error)
    return found, faults


class _Format(msgspec.Struct):
    format: int


def _read(folder: Path) -> Lease:
    path = folder / "lease.json"
    data = path.read_bytes()
    try:
        found = msgspec.json.decode(data, type=_Format).format
        if found == 1:
            return msgspec.convert(migration.from_format_1(msgspec.json.decode(data)), Lease)
        if found != FORMAT:
            raise GpubenchError(f"{path} has format {found}; this gpubench reads up to format {FORMAT}. Upgrade it.")
        return msgspec.json.decode(data, type=Lease)
    except (ValueError, LookupError, TypeError, msgspec.MsgspecError) as error:
        raise Damaged(f"{path} is damaged ({error}). `fab reap` finds its pods without it.") from None
