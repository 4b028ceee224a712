"""Going on after a lost process, so that a variant which hangs or crashes costs only its own row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpubench.harness.faults import DeviceError, Failure
from gpubench.harness.record.schema import Measurement

WHOLE_CASE = ""

_Case = tuple[object, ...]


def _case(blank: Measurement) -> _Case:
    return blank.pack, blank.backend, blank.case, blank.detail.get("device")


@dataclass
class Attempts:
    """What a stage's earlier processes did. The supervisor keeps it, and each new process gets a copy."""

    # Why experimental parts failed, by pack, back end and part. All of a run's stages share it.
    left_out: dict[tuple[object, ...], str] = field(default_factory=dict)
    _done: set[_Case] = field(default_factory=set)
    _lost: dict[tuple[_Case, str], str] = field(default_factory=dict)
    _current: _Case = ()
    part: str | None = None  # that is running, of a case that names its parts

    def begin(self, blank: Measurement) -> None:
        self._current, self.part = _case(blank), None

    def finish(self) -> None:
        self._done.add(self._current)

    def is_done(self, blank: Measurement) -> bool:
        return _case(blank) in self._done

    def blame(self, reason: str) -> bool:
        """Says whether the case can be run again, without the part that was running."""
        if self.part is None or (self._current, self.part) in self._lost:
            return False
        self._lost[self._current, self.part] = reason
        return True

    def leave_out(self, row: Measurement) -> bool:
        """From now on its variant fails at once. Says whether that is news."""
        key = row.pack, row.backend, row.variant
        news = key not in self.left_out
        self.left_out.setdefault(key, row.reason or "")
        return news

    @contextmanager
    def running(self, part: str, tell: Callable[[str | None], None]) -> Iterator[None]:
        if reason := self._lost.get((self._current, part)) or self.left_out.get((*self._current[:2], part)):
            raise Failure(reason)
        outer, self.part = self.part, part
        tell(part)
        try:
            yield
        except Exception as error:
            if not isinstance(error, DeviceError):  # which ends the process, and is this part's doing
                tell(outer)
            raise
        finally:
            self.part = outer
        tell(outer)
