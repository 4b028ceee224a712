"""gpuhunt's public catalogue for RunPod."""

import io
import zipfile

from tests.standins.cloud import sold
from tests.standins.server import Reply, Server

COLUMNS = "instance_name,location,price,cpu,memory,gpu_count,gpu_name,gpu_memory,spot,disk_size,gpu_vendor,flags"


class Catalogue(Server):
    def __init__(self):
        self.paths = []
        self.silent = False
        self.rows = [
            f"{card.sold_on['runpod'].id},{place},{round(price * factor * count, 2)},8,32.0,{count},x,1,False,,nvidia,"
            for card, price in sold("runpod")
            for place, factor in (("EU-RO-1", 1.25), ("US-TX-3", 1.25), ("CA", 1))
            for count in (1, 2)
        ]
        super().__init__()

    def env(self):
        return {"GPUBENCH_PRICES_URL": self.url}

    def handle(self, request):
        self.paths.append(request.path)
        if request.key:
            self.violations.append("a key was sent to the public catalogue")
        if self.silent:
            return self.closing.wait(600) and None
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as files:
            files.writestr("runpod.csv", "\n".join([COLUMNS, *self.rows]))
        bodies = {"/runpod/version": b"20270104-1\n", "/runpod/20270104-1/catalog.zip": packed.getvalue()}
        return Reply(200, bodies[request.path]) if request.path in bodies else Reply(403)
