"""How docker/start.sh and its settings reach a pod: a command and an environment, the same on every cloud."""

import base64
import gzip
import math
import re
from pathlib import Path
from urllib.parse import quote

import gpubench
from gpubench.infra.clouds.base import CloudError, Need, Offer, PodSpec

SCRIPT = Path(gpubench.__file__).parent / "docker" / "start.sh"
MAX_COMMAND_CHARS = 4048  # the smallest of the limits that Vast.ai's pages give for `onstart`
PART_CHARS = 200  # Vast.ai takes 256 characters a variable
MAX_PARTS = 30  # RunPod takes 50 variables
OLDEST_CUDA = (12, 8)
# The traffic that a quote allows for, besides the image.
LIBRARIES_GB = 2.0
RESULTS_GB = 0.5


def image(need: Need) -> str:
    return need.image or need.card.image


def min_cuda(need: Need) -> str | None:
    """The CUDA version that the host's driver must support, or the container bills without starting."""
    if need.card.vendor != "nvidia":
        return None
    named = re.search(r"cuda[-:_]?(\d\d)\.(\d+)", image(need))
    return "{}.{}".format(*max(OLDEST_CUDA, (int(named[1]), int(named[2])) if named else OLDEST_CUDA))


def command(on_pod: str) -> str:
    """One line for any shell. It writes no file, so it also works on a full disk.

    `on_pod` is the cloud's own part of the script, which start.sh describes.
    """
    lines = (line.strip() for line in f"{on_pod}\n{SCRIPT.read_text(encoding='utf-8-sig')}".splitlines())
    script = "\n".join(line for line in lines if line and not line.startswith("#"))
    packed = base64.b64encode(gzip.compress(script.encode(), mtime=0)).decode()
    return f'exec bash -c "$(echo {packed}|base64 -d|gzip -d)"'


def environment(spec: PodSpec, offer: Offer, api_url: str) -> dict[str, str]:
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
        "GPUBENCH_API": api_url,
        "GPUBENCH_TAG": spec.tag,
        "GPUBENCH_DEADLINE": str(int(spec.deadline)),
        "GPUBENCH_HARD_LIMIT": str(int(spec.hard_limit)),
        "GPUBENCH_IDLE_S": str(math.ceil(spec.idle_s)),
        **_traffic(spec, offer),
        **{f"GPUBENCH_TEXT_{index:02}": part for index, part in enumerate(parts)},
    }


def _traffic(spec: PodSpec, offer: Offer) -> dict[str, str]:
    """Prices as milliseconds of rent, because the shell has only whole numbers."""
    if not spec.paid_until or not (offer.usd_per_gb_down or offer.usd_per_gb_up):
        return {}
    down_ms, up_ms = (usd / offer.usd_per_hour * 3_600_000 for usd in (offer.usd_per_gb_down, offer.usd_per_gb_up))
    return {
        "GPUBENCH_PAID_UNTIL": str(int(spec.paid_until)),
        "GPUBENCH_GB_DOWN_MS": str(math.ceil(down_ms)),
        "GPUBENCH_GB_UP_MS": str(math.ceil(up_ms)),
        "GPUBENCH_ALLOWED_MS": str(int(LIBRARIES_GB * down_ms + RESULTS_GB * up_ms)),
    }
