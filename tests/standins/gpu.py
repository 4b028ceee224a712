"""A stand-in's pod plays the card that was rented, with its host's flaw."""

import shlex
from pathlib import Path

import msgspec

from gpubench.infra.remote.admission import Found, Gpu

GIB = 1 << 30
# Where the card is not on RunPod, whose ids are the names that the driver gives.
NAMES = {"a10": "NVIDIA A10", "a100pcie40": "NVIDIA A100-PCIE-40GB"}


def device_name(card):
    if sold := card.on("runpod"):
        return sold.id
    return NAMES.get(card.name) or f"NVIDIA {card.title}".removesuffix(" 16 GB").replace(" Ada", " Ada Generation")


def found(rental):
    """What the admission check finds on it."""
    card, flaw = rental.card, rental.flaw
    if flaw == "cuda":
        return Found(error="cuInit gave CUDA_ERROR_UNKNOWN")
    watts, disk_gb = card.sheet.watts or 350, 2 if flaw == "small disk" else rental.request.get("disk", 20)
    gpu = Gpu(
        name="NVIDIA GeForce GTX 1080" if flaw == "wrong card" else device_name(card),
        memory_bytes=int((8 if flaw == "wrong card" and card.memory_gb > 12 else card.memory_gb) * 0.98 * GIB),
        kernel="ok",
        used_bytes=3 * GIB if flaw == "busy" else 0,
        busy_percent=97 if flaw == "busy" else 0,
        limit_watts=watts * 0.7 if flaw == "power cap" else watts,
        default_limit_watts=watts,
        uncorrected_errors=2 if flaw == "ecc" else 0,
    )
    gpus = [gpu] * (rental.gpu_count - (flaw == "missing gpu"))
    return Found(gpus=gpus, disk_bytes=disk_gb * GIB, disk_free_bytes=(disk_gb - 1) * GIB + 1)


def install(rental):
    if rental.card:
        site = str(Path(__file__).with_name("site"))
        rental.container.card_env = {"PYTHONPATH": site, "STANDIN_CARD": device_name(rental.card)}
        reply = shlex.quote(msgspec.json.encode(found(rental)).decode())
        rental.container.admission.write_text(f"cat >/dev/null; echo gpubench-output-follows; echo {reply}\n")
