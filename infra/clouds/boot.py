"""How docker/start.sh and its settings reach a pod: a command and an environment, the same on every cloud."""

import base64
import gzip
import math
import re
from pathlib import Path
from urllib.parse import quote

import gpubench
from gpubench.infra.clouds.base import CloudError, Need, PodSpec

SCRIPT = Path(gpubench.__file__).parent / "docker" / "start.sh"
MAX_COMMAND_CHARS = 4048  # the smallest of the limits that Vast.ai's pages give for `onstart`
PART_CHARS = 200  # Vast.ai takes 256 characters a variable
MAX_PARTS = 30  # RunPod takes 50 variables
OLDEST_CUDA = (12, 8)


def image(need: Need) -> str:
    return need.image or need.card.image


def min_cuda(need: Need) -> str | None:
    """The CUDA version that the host's driver must support, or the container bills without starting."""
    if need.card.vendor != "nvidia":
        return None
    named = re.search(r"cuda[-:_]?(\d\d)\.(\d+)", image(need))
    return "{}.{}".format(*max(OLDEST_CUDA, (int(named[1]), int(named[2])) if named else OLDEST_CUDA))


def command() -> str:
    """One line for any shell. It writes no file, so it also works on a full disk."""
    lines = (line.strip() for line in SCRIPT.read_text(encoding="utf-8-sig").splitlines())
    script = "\n".join(line for line in lines if line and not line.startswith("#"))
    packed = base64.b64encode(gzip.compress(script.encode(), mtime=0)).decode()
    return f'exec bash -c "$(echo {packed}|base64 -d|gzip -d)"'


def environment(spec: PodSpec, cloud: str, api_url: str) -> dict[str, str]:
    """Free text goes as base64 in short parts: the clouds quote, template and limit values in their own ways."""
    label = quote(f"gpubench-{spec.stack}", safe="")
    upload_url = f"{spec.upload_url.strip().rstrip('/')}/{label}" if spec.upload_url else ""
    upload_key = (spec.upload_key or "").strip() if upload_url else ""
    lines = [spec.public_key.strip(), upload_url, upload_key]
    if not all(line.isprintable() for line in lines):
        raise CloudError("uploadUrl and GPUBENCH_UPLOAD_KEY must each be one line of plain text.")
    text = base64.b64encode("".join(f"{line}\n" for line in lines).encode()).decode()
    parts = [text[start : start + PART_CHARS] for start in range(0, len(text), PART_CHARS)]
    if len(parts) > MAX_PARTS:
        raise CloudError("uploadUrl and GPUBENCH_UPLOAD_KEY are too long: the limit is 4,000 characters for both.")
    return {
        "GPUBENCH_CLOUD": cloud,
        "GPUBENCH_API": api_url,
        "GPUBENCH_TAG": spec.tag,
        "GPUBENCH_DEADLINE": str(int(spec.deadline)),
        "GPUBENCH_HARD_LIMIT": str(int(spec.hard_limit)),
        "GPUBENCH_IDLE_S": str(math.ceil(spec.idle_s)),
        **{f"GPUBENCH_TEXT_{index:02}": part for index, part in enumerate(parts)},
    }
