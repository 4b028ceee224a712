"""What one pod is sent: only the pieces that it has not had. Where that memory is wrong, the pod says what it lacks."""

import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpubench import errors
from gpubench.bench import pod
from gpubench.bench.bundle.archive import Archive
from gpubench.bench.pod.jobs import Order
from gpubench.bench.pod.store import checksum

PACKAGE = Path(errors.__file__).resolve().parent
POD = Path(pod.__file__).resolve().parent
GZIP = 31  # zlib's way to ask for that format
BLOCK_BYTES = 1 << 18


class Upload:
    def __init__(self, archive: Archive, memory: Path) -> None:
        """`memory` is a file that lists what this pod was sent."""
        self.archive, self.memory = archive, memory
        self.agent = _agent_files()
        self.agent_id = checksum(repr(self.agent).encode())[:16]
        self.sizes = archive.sizes() | {self.agent_id: sum(map(len, self.agent.values()))}
        self.due = set(self.sizes)
        with suppress(OSError):
            self.due -= set(memory.read_text(encoding="ascii", errors="replace").split())

    @property
    def due_bytes(self) -> int:
        return sum(self.sizes[name] for name in self.due)

    def want(self, names: Iterable[str]) -> None:
        """A pod gets nothing but the bundle, whatever it asks for."""
        self.due |= self.sizes.keys() & names

    def stream(self, order: Order, secrets: dict[str, str]) -> Iterator[bytes]:
        """The agent's standard input. After a broken link the pod is asked, so that nothing is sent twice."""
        due, self.due = self.due, set()
        with suppress(OSError), self.memory.open("a", encoding="ascii") as file:
            file.write("".join(f"{name}\n" for name in due))
        zipped = self._zipped_agent() if self.agent_id in due else b""
        packer = zlib.compressobj(1, wbits=GZIP)
        lines = json.dumps(dataclasses.asdict(order)), json.dumps(secrets), ""
        block = bytearray(b"%d\n%b%b" % (len(zipped), zipped, packer.compress("\n".join(lines).encode())))
        for name in (each for each in self.sizes if each in due and each != self.agent_id):
            data = self.archive.read(name)
            block += packer.compress(b"%b %d\n%b" % (name.encode(), len(data), data))
            if len(block) > BLOCK_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block + packer.flush())

    def _zipped_agent(self) -> bytes:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
            for name, data in self.agent.items():
                zipped.writestr(name, data)
        return buffer.getvalue()


def _agent_files() -> dict[str, bytes]:
    paths = {f"bench/pod/{path.name}": path for path in sorted(POD.glob("*.py"))}
    paths |= {f"{name}.py": PACKAGE / f"{name}.py" for name in ("errors", "files", "masking", "text")}
    paths["constraints.txt"] = POD.parents[1] / "constraints.txt"
    packages = {"gpubench/__init__.py": b"", "gpubench/bench/__init__.py": b""}
    return packages | {f"gpubench/{name}": path.read_bytes() for name, path in paths.items()}
