"""How docker/start.sh and its settings reach a pod: a command and an environment, the same on every cloud."""

import base64
import gzip
import math
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import gpubench
from gpubench.infra.clouds.base import PYTORCH_IMAGE, USUAL_BOOT_S, CloudError, Need, Offer, PodSpec

SCRIPT = Path(gpubench.__file__).parent / "docker" / "start.sh"
MAX_COMMAND_CHARS = 4080  # Vast.ai takes 4096 for the entry point and its arguments together
PART_CHARS = 200  # Vast.ai takes 256 characters a variable
MAX_PARTS = 30  # RunPod takes 50 variables
OLDEST_CUDA = (12, 8)
# The traffic that a quote allows for, besides the image.
LIBRARIES_GB = 2.0
RESULTS_GB = 0.5
START_S = 120.0  # of a usual boot, all but the pull
# NVIDIA's runtime then adds its Vulkan driver. Only on request: some hosts cannot start such a container.
GRAPHICS = {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility,graphics"}
# CUDA 12.9 may be spelt cuda:12.9.1, cuda12.9, cu129, cu1290 or cuda1290.
CUDA_IN_TAG = re.compile(r"(?<![a-z])cu(?:da)?[-:_]?(1\d)(?:\.(\d+)|(\d)\d?)?(?!\d)")


class Images(NamedTuple):
    plain: str
    pytorch: str


ROCM = Images("rocm/dev-ubuntu-22.04:7.0-complete", "rocm/pytorch:rocm7.0_ubuntu22.04_py3.10_pytorch_release_2.8.0")


def image(need: Need, cached: Images) -> str:
    """`cached` are the CUDA images that the cloud's hosts keep. Neither may need a driver above OLDEST_CUDA."""
    usual = cached if need.card.vendor == "nvidia" else ROCM
    return usual.pytorch if need.image == PYTORCH_IMAGE else need.image or need.card.image or usual.plain


def image_gb(image: str | None) -> float:
    """An allowance for the layers that a host does not have."""
    return 10.0 if "torch" in (image or "") else 6.0


def seconds(image: str | None, down_mbits: object) -> float:
    """The usual time from renting to a login."""
    return START_S + image_gb(image) * 8000 / down_mbits if isinstance(down_mbits, int | float) else USUAL_BOOT_S


def min_cuda(need: Need) -> str | None:
    """The CUDA version that the host's driver must support, or the container bills without starting."""
    if need.card.vendor != "nvidia":
        return None
    named = CUDA_IN_TAG.findall(f"{need.image} {need.card.image}".lower())
    return "{}.{}".format(
        *max([OLDEST_CUDA, *((int(major), int(minor or digit or 0)) for major, minor, digit in named)])
    )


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
        **(GRAPHICS if spec.need.vulkan and spec.need.card.vendor == "nvidia" else {}),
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
