"""The lease on disk: a tag, its SSH keys, and every pod that was ever asked for under it.

The plugin, the guard and the tasks share it. Each change is made under one lock, on a fresh copy.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpubench.errors import GpubenchError
from gpubench.infra import clock
from gpubench.infra.clouds.base import Address, Machine
from gpubench.infra.config import names
from gpubench.infra.config.settings import FREE_CLOUDS, Settings
from gpubench.infra.pricing import quotes
from gpubench.infra.remote.ssh import Login
from gpubench.text import Say

FORMAT = 1
MAX_NOTES = 20
SPARE_BYTES = 4 << 20
OWN_STATE = "file://~/.gpubench/state"


class Attempt(msgspec.Struct, kw_only=True, eq=False):
    """One request to rent, recorded before it is sent. Times are epoch seconds by the cloud's clock."""

    name: str
    cloud: str
    tier: str = ""
    key_id: str
    account: str | None = None
    usd_per_hour: float = 0.0
    quoted_usd_per_hour: float = 0.0
    usd_once: float = 0.0
    budget_usd: float = 0.0
    machine: Machine = {}
    created: float
    deadline: float
    limit: float = 0.0
    settled: float = 0.0  # before this, a listing without the pod may only be late
    pod_id: str | None = None
    seen: bool = False  # in a listing
    stopped: bool = False  # by the latest listing
    address: Address | None = None
    host_key: str | None = None
    root: str = ""  # the pod's folder, there
    ready: bool = False
    foreign: bool = False  # rented from another machine, which has its SSH key and its guard
    published: float | None = None  # the deadline that the pod and its name were last given
    doomed: str | None = None  # why it must end
    used: bool = False  # since a copy last found nothing on it that is not home
    on_ready: str | None = None  # the onReady command that has run on it
    emptied: bool = False  # its last copy home succeeded
    ended: float | None = None  # when it was shown to be gone

    @property
    def free(self) -> bool:
        return self.cloud in FREE_CLOUDS

    @property
    def at_stake(self) -> bool:
        """Whether results may go down with it that could still be copied. A free pod's are kept where they are."""
        return self.ready and self.used and not (self.emptied or self.stopped or self.free or self.ended)

    def doom(self, why: str, by: float) -> None:
        """Decide that it ends. Should whoever decided fail to end it, the guard does so from the time `by`."""
        self.doomed = self.doomed or why
        self.deadline = min(self.deadline, by)

    def cost_usd(self, now: float) -> float:
        if not self.pod_id:
            return 0.0
        return quotes.cost(self.usd_per_hour, self.usd_once, (self.ended or now) - self.created)


class Lease(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    revision: int = 0
    tag: str
    stack: str
    backend: str = ""  # stacks of one name in two of Pulumi's back ends are different stacks
    project: str = ""
    settings: Settings = Settings()
    card: dict[str, Any] | None = None
    skew_s: float = 0.0
    attempts: list[Attempt] = []
    budget_from: int = 0  # the first attempt of the latest `up`
    runs: dict[str, bool] = {}  # by stamp: whether it is finished and home
    attendant: int | None = None  # a process that is copying results itself
    refused_key: str | None = None  # the fingerprint of the guard's key, once the cloud has refused it
    closed: bool = False  # nothing more may be rented
    forgotten: bool = False  # the user's word stands for a listing
    notes: list[str] = []  # what the guard did while nobody was looking
    failure: tuple[str, str] | None = None  # the kind and text of the error that ended the latest `up`

    @property
    def folder(self) -> Path:
        return root() / self.tag

    @property
    def results(self) -> Path:
        return Path(self.project) / "results" / self.stack

    @property
    def rescued(self) -> Path:
        return home() / "rescued" / self.stack

    @property
    def billing(self) -> list[Attempt]:
        """Whatever has not been shown to be gone."""
        return [attempt for attempt in self.attempts if attempt.ended is None]

    @property
    def current(self) -> Attempt | None:
        return next((attempt for attempt in reversed(self.billing) if not attempt.doomed), None)

    def login(self, attempt: Attempt) -> Login:
        own_host = self.settings.host if attempt.cloud == "ssh" else None
        return Login(self.stack, self.folder, attempt.address, attempt.host_key, own_host)

    def now(self) -> float:
        """The time by the cloud's clock: the desk's may be an hour off."""
        return clock.now() + self.skew_s

    def spent_usd(self) -> float:
        return sum(attempt.cost_usd(self.now()) for attempt in self.attempts[self.budget_from :])

    def spent_besides_usd(self, attempt: Attempt) -> float:
        """On the hosts that failed to boot before this one."""
        return sum(each.cost_usd(self.now()) for each in self.attempts[self.budget_from :] if each is not attempt)

    def note(self, text: str) -> None:
        with self.editing():
            self.notes = [*self.notes, f"{clock.moment(self.now())}: {text}"][-MAX_NOTES:]

    def reload(self) -> None:
        """Take over other processes' changes, in place, so that an `Attempt` in hand stays good."""
        try:
            stored = _read(self.folder)
        except FileNotFoundError:
            self.closed = True
            return
        except (OSError, GpubenchError):
            return  # what we remember is then the best record there is
        if stored.revision != self.revision:
            self._become(stored)

    @contextlib.contextmanager
    def editing(self, *, must_save: bool = False) -> Iterator[None]:
        """A full disk must stop a pod from being rented, but never from being ended: hence `must_save`."""
        import filelock

        with contextlib.ExitStack() as held:
            failure: OSError | None = None
            try:
                held.enter_context(filelock.FileLock(root() / "lock", timeout=5))
            except OSError as error:
                failure = error
            self.reload()
            before, count = msgspec.json.encode(self), len(self.attempts)
            yield
            if not failure and msgspec.json.encode(self) != before:
                try:
                    self._save(use_spare_room=not must_save)
                except OSError as error:
                    failure = error
            if failure and must_save:
                self._become(msgspec.json.decode(before, type=Lease))
                del self.attempts[count:]
                raise GpubenchError(f"Cannot record the lease in {self.folder}: {failure}")

    def _become(self, other: "Lease") -> None:
        """Never drops an attempt that only we remember."""
        for mine, theirs in zip(self.attempts, other.attempts, strict=False):
            _assign(mine, theirs)
        other.attempts[: len(self.attempts)] = self.attempts
        _assign(self, other)

    def keep_spare_room(self) -> None:
        """So that a disk which fills later can still take the record of the pod's end, and its last run."""
        with contextlib.suppress(OSError):
            (self.folder / "spare").write_bytes(os.urandom(SPARE_BYTES))  # zeros may take no room

    def free_spare_room(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "spare").unlink()

    def _save(self, use_spare_room: bool = False) -> None:
        draft = self.folder / "lease.json.new"
        text = msgspec.json.encode(msgspec.structs.replace(self, revision=self.revision + 1))
        try:
            write_durably(draft, text)
        except OSError:
            if not use_spare_room:
                raise
            self.free_spare_room()
            write_durably(draft, text)
        draft.replace(self.folder / "lease.json")
        self.revision += 1
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            _sync(self.folder)


def write_durably(path: Path, data: bytes) -> None:
    """Otherwise a power cut can leave the file empty, and its pod out of reach."""
    path.write_bytes(data)
    _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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


def create(tag: str, stack: str, project: Path) -> Lease:
    lease = Lease(tag=names.checked_tag(tag), stack=stack, backend=backend(), project=str(project))
    lease.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lease._save()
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


def damaged() -> dict[str, str]:
    """What is wrong with each lease that cannot be read, by the stack that its tag names."""
    _, faults = _read_all()
    return {names.stack_of(tag): fault for tag, fault in faults.items()}


def billing_stacks(say: Say | None = None) -> set[str]:
    """Those with a paid pod that has not been shown to be gone."""
    return {lease.stack for lease in everything(say) if any(not pod.free for pod in lease.billing)}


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


def of_stack(stack: str) -> list[Lease]:
    return [lease for lease in everything() if lease.stack == stack and lease.backend == backend()]


def remove(lease: Lease) -> None:
    with lease.editing():
        shutil.rmtree(lease.folder, ignore_errors=True)


class Damaged(GpubenchError):
    """A lease's file cannot be understood."""


class _Format(msgspec.Struct):
    format: int


def _read(folder: Path) -> Lease:
    path = folder / "lease.json"
    data = path.read_bytes()
    try:
        if (found := msgspec.json.decode(data, type=_Format).format) != FORMAT:
            raise GpubenchError(f"{path} has format {found}; this gpubench reads format {FORMAT}. Upgrade it.")
        return msgspec.json.decode(data, type=Lease)
    except (ValueError, msgspec.MsgspecError) as error:
        raise Damaged(f"{path} is damaged ({error}). `fab reap` finds its pods without it.") from None


def _assign(target: msgspec.Struct, source: msgspec.Struct) -> None:
    for field in source.__struct_fields__:
        setattr(target, field, getattr(source, field))
