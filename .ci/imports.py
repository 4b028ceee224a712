"""Fails if a folder imports what it may not. It reads every file, since a pack's folder need not be a package."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

SHARED = "errors files masking processes text __version__"
# The harness's types, and the pure functions that the client and the pod must agree on. None touches a device.
READING = "harness.spec harness.record harness.faults harness.backends.BACKENDS"
MEASURING = f"{READING} harness.backends harness.pack harness.measure harness.check"
RENTING = "infra.clock infra.config infra.clouds infra.pricing infra.remote infra.rental"
MAY_IMPORT = {  # besides itself; the first prefix that matches a file decides
    "infra/config": "infra.clouds",
    "infra/remote": "infra.clock infra.config infra.clouds.base",
    "infra/clouds": "infra.config infra.remote infra.rental",
    "infra/pricing": "infra.clock infra.config infra.clouds",
    "infra/rental": RENTING,
    "infra": "infra",
    "bench/pod": "",
    "bench/bundle": f"{READING} bench.pod infra.config infra.clouds infra.rental",
    "bench/results": f"{READING} bench.bundle infra.config",
    "bench/setup": "bench.pod infra.config infra.pulumi",
    "bench/run": f"{READING} bench.pod bench.bundle bench.results bench.setup infra",
    "bench": f"{READING} harness.command bench infra",
    "harness/record": READING,
    "harness/spec": f"{READING} harness.measure",
    "harness/backends": f"{READING} harness.measure",
    "harness/measure": MEASURING,
    "harness/check": MEASURING,
    "harness/command": f"{READING} harness.measure",
    "harness/ops": MEASURING,
    "harness": "harness",
    "packs": "harness",
}
PACKAGES = {"bench", "harness", "infra", "packs"}
CLIENT_LIBRARIES = {"fabric", "invoke", "paramiko", "pulumi", "runpod", "vastai"}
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
    folder = next(each for each in MAY_IMPORT if path.is_relative_to(each))
    top, _, rest = name.partition(".")
    if top in PACKAGES:
        return f"import it as gpubench.{name}"
    if folder != "infra/clouds" and name.startswith(CLOUD_SPECIFIC):
        return "only infra/clouds knows a cloud by name"
    if top == "gpubench" and rest:
        allowed = f"{folder.replace('/', '.')} {MAY_IMPORT[folder]} {SHARED}".split()
        return None if f"{rest}.".startswith(tuple(f"{each}." for each in allowed)) else f"{folder} may not import it"
    if folder == "bench/pod" and top not in sys.stdlib_module_names:
        return "bench/pod runs before any library is installed"
    if path.parts[0] in ("harness", "packs") and top in CLIENT_LIBRARIES:
        return "a pod has no such library"
    return None


def main() -> int:
    # A template is a user's code.
    paths = [
        path for top in sorted(PACKAGES) for path in sorted(Path(top).rglob("*.py")) if "templates" not in path.parts
    ]
    faults = [
        f"{path}:{line}: {name}: {why}"
        for path in paths
        for line, name in imports(path, path.read_bytes())
        if (why := objection(path, name))
    ]
    print("\n".join(faults) or f"{len(paths)} files import only what they may.")
    return 1 if faults or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
