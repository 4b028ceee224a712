"""The gate's test of itself: answers that cost no work must not pass."""


class Decoys:
    """A decoy gets through if no set of inputs rejects it. One that is always exactly right is no decoy."""

    def __init__(self) -> None:
        self._passed: dict[str, None] = {}
        self._failed: dict[str, None] = {}

    def note(self, name: str, *, exact: bool, passes: bool) -> None:
        if not exact:
            (self._passed if passes else self._failed)[name] = None

    @property
    def rejected(self) -> list[str]:
        return list(self._failed)

    @property
    def survivors(self) -> list[str]:
        return [name for name in self._passed if name not in self._failed]


def too_loose(survivors: list[str], rtol: float, atol: float) -> str:
    return f"the tolerance (rtol {rtol:g}, atol {atol:g}) proves nothing: it passes {survivors[0]}. Tighten it"
