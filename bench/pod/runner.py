"""A job's own process: wait for the card, prepare the tree and the packages, run the harness, leave its exit status."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpubench.bench.pod import machine, orphans, packages
from gpubench.bench.pod.jobs import LOST, Job, Order, all_jobs
from gpubench.bench.pod.needs import Needs
from gpubench.bench.pod.store import Store
from gpubench.bench.pod.tree import Tree
from gpubench.errors import GpubenchError
from gpubench.files import write_whole
from gpubench.masking import SHORTEST_LINE, Mask

BAD_INPUT = 2
STOP_PATIENCE_S = 10
TAIL_BYTES = 4096
BLOCK_BYTES = 1 << 20
MAX_NAMED_FILES = 20


class Runner:
    def __init__(self, job: Job, lock: int) -> None:
        self.job, self.lock = job, lock
        self.order = Order(**job.ordered())
        self.secrets = {name: os.environ[name] for name in self.order.secrets}
        self.complaint: deque[bytes] = deque(maxlen=2)  # the end of the harness's standard error

    def say(self, text: str) -> None:
        print(Mask(self.secrets.values()).text(text), flush=True)

    def run(self) -> None:
        orphans.adopt()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        rc, error = LOST, ""
        try:
            self._wait_for_card()
            rc, error = self._measure()
        except (GpubenchError, OSError) as problem:
            rc, error = BAD_INPUT, str(problem)
        except KeyboardInterrupt:
            error = "Stopped."
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            orphans.kill_all()
            with suppress(OSError):
                self._name_leaks()
            with suppress(OSError):
                self._keep_logs(Mask(self.secrets.values()).text(error))
            self.job.finish(rc)

    def _wait_for_card(self) -> None:
        """Two runs at once would each measure half a card."""
        for earlier in all_jobs(self.job.root):
            if earlier.stamp < self.job.stamp and earlier.alive():
                if earlier.read("replaced") is None and earlier.read("rc") is None:
                    self.say(
                        f"Waiting for the run {earlier.stamp}, which has the card. Collect with --replace to stop it."
                    )
                while earlier.alive():
                    time.sleep(0.1)

    def _measure(self) -> tuple[int, str]:
        """The exit status, and what went wrong that the harness's log does not tell."""
        job, order = self.job, self.order
        tree = Tree(job.root / "trees" / order.tree)
        version = tree.update(Store(job.root), order.pages)
        env = machine.environment() | _caches(job.root / "cache")
        venv, more = packages.prepare(job.root, Needs(**order.needs), tree, env | order.env, self.say)
        env |= more
        # After the environment's programs come the image's, and last the uv that we installed.
        programs = [venv / "bin", env.get("PATH", os.defpath), Path(sys.executable).parent, job.root / "venv" / "bin"]
        env["PATH"] = os.pathsep.join(map(str, programs))
        env["VIRTUAL_ENV"] = str(venv)
        self._point_logins_at(tree.folder / order.folder, env)
        context = order.context | {"tree": {"version": version, "marks": str(tree.marks)}}
        job.write("context.json", json.dumps(context | {"pod_age_s": order.age_s + time.monotonic() - order.received}))
        job.write("started", str(time.time()))
        env["GPUBENCH_CONTEXT"] = str(job.folder / "context.json")
        command = [str(venv / "bin" / "python"), "-m", "harness", "run", f"--out={job.out}", *order.argv]
        # It shares our lock, so that the card counts as taken for as long as either of us lives.
        harness = subprocess.Popen(
            command, cwd=tree.folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, pass_fds=[self.lock]
        )
        listener = threading.Thread(target=self._listen, args=[harness.stderr], daemon=True)
        listener.start()
        try:
            rc = orphans.wait_for(harness.pid)
        except KeyboardInterrupt:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with suppress(subprocess.TimeoutExpired):
                harness.wait(STOP_PATIENCE_S)
            harness.kill()
            raise
        if rc < 0:
            return 128 - rc, f"The harness was killed by {signal.Signals(-rc).name}."
        if not rc or b"\nRESULT" in b"\n" + _tail(job.out / "log.txt"):
            return rc, ""
        listener.join(1)
        return rc, b"".join(self.complaint)[-TAIL_BYTES:].decode(errors="replace").strip()

    def _listen(self, errors: IO[bytes]) -> None:
        mask = Mask(self.secrets.values())
        while data := errors.read(TAIL_BYTES):
            self.complaint.append(mask.feed(data))

    def _point_logins_at(self, folder: Path, env: dict[str, str]) -> None:
        """`fab ssh` starts in `code`, with what `code.sh` exports."""
        link = self.job.root / "code"
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
        added = {name: value for name, value in env.items() if os.environ.get(name) != value}
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in added.items()]
        write_whole(self.job.root / "code.sh", "".join(lines))

    def _name_leaks(self) -> None:
        """The job's files are downloaded as it wrote them. A short value would be found in any file by chance."""
        masks = {name: Mask([value]) for name, value in self.secrets.items() if len(value) >= SHORTEST_LINE}
        leaks = []
        for path in sorted(self.job.out.rglob("*")) if masks else []:
            where = path.relative_to(self.job.out)
            if names := [name for name, mask in masks.items() if any(each in bytes(where) for each in mask.values)]:
                leaks.append((names, f"the name of {where}. Rename it before you share the run"))
            if path.is_file() and (names := _secrets_in(path, masks)):
                leaks.append((names, f"{where}. Do not share that file"))
        for names, place in leaks[:MAX_NAMED_FILES]:
            self.say(f"Warning: the job wrote the value of {' and '.join(names)} into {place}.")
        if len(leaks) > MAX_NAMED_FILES:
            self.say(f"Warning: {len(leaks) - MAX_NAMED_FILES} more of its files hold a secret.")

    def _keep_logs(self, error: str) -> None:
        """Only the run's folder is downloaded, so what explains a failure goes there."""
        self.job.out.mkdir(parents=True, exist_ok=True)
        if error:
            self.job.write("error", error)
        if text := "\n".join(filter(None, [self.job.read("setup.txt"), error])):
            write_whole(self.job.out / "setup.txt", text + "\n")


def _caches(folder: Path) -> dict[str, str]:
    """Hugging Face, Triton, ccache and uv keep theirs in the home folder. Inductor's would be a temporary one."""
    folder.mkdir(exist_ok=True)
    return {"GPUBENCH_CACHE": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder / "torchinductor")}


def _secrets_in(path: Path, masks: dict[str, Mask]) -> list[str]:
    overlap = max(len(value) for mask in masks.values() for value in mask.values)
    found: set[str] = set()
    with path.open("rb") as file:
        data = b""
        while block := file.read(BLOCK_BYTES):
            data = data[-overlap:] + block
            found.update(name for name, mask in masks.items() if any(value in data for value in mask.values))
    return sorted(found)


def _tail(path: Path) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TAIL_BYTES))
        return file.read()
    return b""


if __name__ == "__main__":
    Runner(Job(Path(sys.argv[1]), sys.argv[2]), int(sys.argv[3])).run()
