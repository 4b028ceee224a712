"""The price catalogues that the gpuhunt project publishes every hour.

Its library is not used: that loads nine clouds' catalogues before it answers, and without a time limit.
"""

import csv
import io
import re
import zipfile
import zlib

from urllib3.exceptions import HTTPError

from gpubench.infra.clouds.base import CloudError
from gpubench.infra.clouds.http import Wire

ADDRESS = "https://dstack-gpu-pricing.s3.eu-west-1.amazonaws.com/v3"
ADDRESS_VARIABLE = "GPUBENCH_PRICES_URL"
MAX_BYTES = 16 << 20


def rows(address: str, provider: str) -> list[dict[str, str]]:
    wire = Wire("The public price catalogue", "", ADDRESS_VARIABLE, address)

    def get(path: str) -> bytes:
        with wire.request("list prices", "GET", f"/{provider}/{path}", stream=True) as reply:
            if reply.status_code != 200:
                raise CloudError(f"{wire.title} answered HTTP {reply.status_code}.")
            return bytes(reply.raw.read(MAX_BYTES, decode_content=True))

    try:
        version = get("version").decode().strip()
        if not re.fullmatch(r"\w[\w.-]{0,99}", version):
            raise ValueError(version)
        with zipfile.ZipFile(io.BytesIO(get(f"{version}/catalog.zip"))) as files, files.open(f"{provider}.csv") as file:
            return list(csv.DictReader(io.StringIO(file.read(MAX_BYTES).decode("utf-8-sig")), restval=""))
    except (
        ValueError,
        KeyError,
        OSError,
        EOFError,
        RuntimeError,
        csv.Error,
        zipfile.BadZipFile,
        zlib.error,
        HTTPError,
    ):
        raise CloudError(f"{wire.title} could not be read.") from None
