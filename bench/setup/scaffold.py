"""`fab new`: a copy of one of the examples, under the user's name."""

import json
import re
import shlex
from pathlib import Path

from gpubench import errors
from gpubench.errors import GpubenchError, unknown

EXAMPLES = Path(errors.__file__).with_name("examples")


def write_pack(folder: Path, kind: str) -> str:
    """Writes the pack, and returns what to tell the user. It replaces no file."""
    kinds = {path.name: path for path in EXAMPLES.iterdir() if any(path.glob("[!_]*.*"))}
    if kind.lower() not in kinds:
        raise unknown("kind", kind, kinds)
    name = folder.resolve().name
    if not 0 < len(name) <= 100 or not name.isprintable():
        raise GpubenchError(f"{name!r} cannot name a pack: use 1 to 100 printable characters.")
    sources = sorted(path for path in kinds[kind.lower()].iterdir() if path.is_file())
    # A file of ops has no manifest to name it, so it takes the name itself.
    targets = {source: f"{name}.py" if source.name == "ops.py" else source.name for source in sources}
    if f"{name}.py" in targets.values() and name in ("gpubench", "torch", "triton"):
        raise GpubenchError(f"{name}.py would hide the package {name} from itself. Choose another name.")
    if taken := [target for target in targets.values() if (folder / target).exists()]:
        raise GpubenchError(f"{folder} already has {', '.join(taken)}. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
    for source, target in targets.items():
        text = source.read_text(encoding="utf-8")
        if source.name == "pack.toml":
            text = re.sub(r"\Aname = .*", lambda _: f"name = {json.dumps(name, ensure_ascii=False)}", text)
        (folder / target).write_text(text, encoding="utf-8")
    place = shlex.quote(str(folder))
    return (
        f"Wrote {', '.join(targets.values())} in {folder}.\n"
        f"  Try it here, free:  gpubench check --pack {place}\n"
        f"  Then on a card:     gpubench run --stacks rtx4090 --pack {place}"
    )
