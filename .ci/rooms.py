"""Fails if a room imports what it may not. It reads every file, since a pack's folder need not be a package."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

# The harness's types, and the pure functions that both ends must agree on. None of them touches a device.
READING_RESULTS = ["record", "manifest", "request", "settings", "faults", "markdown", "row", "command.read_log"]
MAY_IMPORT = {  # the first prefix that matches a file decides
    "bench/pod": ["bench.pod"],
    "bench": ["bench", "infra", *(f"harness.{each}" for each in READING_RESULTS)],
    "harness": ["harness"],
    "infra": ["infra"],
    "packs": ["packs", "harness"],
}
ROOMS = {"bench", "harness", "infra", "packs"}
DESK_LIBRARIES = {"fabric", "invoke", "paramiko", "pulumi", "runpod", "vastai"}
CLOUD_SPECIFIC = ("runpod", "vastai", "gpubench.infra.clouds.runpod", "gpubench.infra.clouds.vast")


def imports(path: Path, source: bytes) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(source, path)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ["gpubench", *path.parts[: -node.level]] if node.level else []
            yield from (
                (node.lineno, ".".join(filter(None, [*package, node.module, each.name]))) for each in node.names
            )


def objection(path: Path, name: str) -> str | None:
    room = next(each for each in MAY_IMPORT if path.is_relative_to(each))
    top, _, rest = name.partition(".")
    if top in ROOMS:
        return f"import it as gpubench.{name}"
    if room == "bench" and name.startswith(CLOUD_SPECIFIC):
        return "bench knows no cloud by name"
    if top == "gpubench" and rest:
        allowed = [*MAY_IMPORT[room], "errors", "__version__"]
        return None if f"{rest}.".startswith(tuple(f"{each}." for each in allowed)) else f"{room} may not import it"
    if room == "bench/pod" and top not in sys.stdlib_module_names:
        return "bench/pod runs before any library is installed"
    if room in ("harness", "packs") and top in DESK_LIBRARIES:
        return "a pod has no such library"
    return None


def main() -> int:
    # A template is a user's code, and belongs to no room.
    paths = [
        path for room in sorted(ROOMS) for path in sorted(Path(room).rglob("*.py")) if "templates" not in path.parts
    ]
    faults = [
        f"{path}:{line}: {name}: {why}"
        for path in paths
        for line, name in imports(path, path.read_bytes())
        if (why := objection(path, name))
    ]
    print("\n".join(faults) or f"{len(paths)} files keep to their rooms.")
    return 1 if faults or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
