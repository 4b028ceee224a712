"""A third cloud, whole. test_registry.py puts it in a copy of infra/clouds."""

import msgspec
import requests

from gpubench.infra.clouds import boot, http
from gpubench.infra.clouds.base import Address, CloudError, Offer, Pod, Vendor
from gpubench.infra.clouds.keys import Keys
from gpubench.infra.config.cards import CloudCard

ON_POD = """
key=$TOY_POD_TOKEN path=/boxes/$TOY_BOX
end_pod() { ask POST "$path/scrap" {}; }
"""


class Toy:
    name = "toy"
    can_rename = False
    skew_s = 0.0

    def __init__(self):
        self._key, _ = VENDOR.keys.find()
        self._wire = http.Wire("Toy", self._key, "TOY_URL", "")
        self.key_id = self._wire.key_id

    def account(self):
        return None

    def offers(self, need):
        return [Offer(cloud=self.name, tier=need.tier, id=need.card.on(self.name).id, usd_per_hour=0.25)]

    def create(self, offer, spec):
        env = boot.environment(spec, offer, self._wire.url)
        return _pod(self._call("POST", "/boxes", name=spec.name, kind=offer.id, env=env, run=boot.command(ON_POD)))

    def get(self, pod_id):
        return next((pod for pod in self.pods() if pod.id == pod_id), None)

    def pods(self):
        return list(map(_pod, self._call("GET", "/boxes")))

    def logs(self, pod_id):
        return ""

    def rename(self, pod_id, name):
        raise CloudError("Toy cannot rename a box.")

    def terminate(self, pod_id):
        self._call("POST", f"/boxes/{pod_id}/scrap")

    def _call(self, method, path, **body):
        options = {"json": body, "headers": {"Authorization": f"Bearer {self._key}"}, "timeout": http.TIMEOUT_S}
        return self._wire.send(path, lambda: requests.request(method, self._wire.url + path, **options)).json()


def _pod(row):
    return Pod(id=row["id"], name=row["name"], state="running", addresses=(msgspec.convert(row["ssh"], Address),))


VENDOR = Vendor(
    open=Toy,
    keys=Keys("Toy", "TOY_TOKEN"),
    pod_key_variable="TOY_POD_TOKEN",
    cards={"rtx4090": CloudCard("big-green")},
    address_variable="TOY_URL",
)
