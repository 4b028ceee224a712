"""A third cloud is one module and one line."""

import getpass
import re
import shutil
import subprocess
import sys
import time

import msgspec
import pytest

from tests.bench.helpers import fab, rates, records, write, write_pack
from tests.infra.clouds import toy as module
from tests.standins.cloud import StandIn
from tests.standins.fixtures import serving, wait_for
from tests.standins.renting import need, spec
from tests.standins.server import Reply


class ToyStandIn(StandIn):
    ROUTES = {
        "create": "POST /boxes",
        "list": "GET /boxes",
        "get": r"GET /boxes/(\d+)",
        "delete": r"POST /boxes/(\d+)/scrap",
    }
    POD_MAY = ("get", "delete")
    error = staticmethod(Reply)

    def env(self):
        return {"TOY_URL": self.url, "TOY_TOKEN": self.key}

    def on_create(self, request):
        return Reply(200, self._row(self._rent(request, request.json["name"], 0.25, need("rtx4090").card)))

    def on_list(self, request):
        return Reply(200, list(map(self._row, self._listed(request))))

    def on_get(self, request, pod_id):
        return Reply(200, self._row(self.find(pod_id)))

    def on_delete(self, request, pod_id):
        self.end(self.find(pod_id), request.by)
        return Reply(200, {})

    def _start(self, rental):
        env = {**rental.request["env"], "TOY_BOX": rental.id, "TOY_POD_TOKEN": rental.key, **self.pod_env}
        rental.container.start(["bash", "-c", rental.request["run"]], env)

    def _row(self, rental):
        ssh = {"host": "127.0.0.1", "port": self._port(rental), "user": getpass.getuser()}
        return {"id": rental.id, "name": rental.name, "ssh": ssh}


@pytest.fixture
def toy(monkeypatch):
    with serving(ToyStandIn(), monkeypatch) as server:
        yield server


def test_a_third_cloud_rents_collects_and_destroys_and_its_key_is_guarded(
    toy, project, checkout, tmp_path, monkeypatch
):
    folder = shutil.copytree(checkout / "gpubench", tmp_path / "fork" / "gpubench") / "infra" / "clouds"
    shutil.copy(module.__file__, folder)
    shutil.copy(checkout / "constraints.txt", tmp_path / "fork" / "gpubench")
    registry = folder / "__init__.py"
    registry.write_text(re.sub(r"(?m)^PAID_CLOUDS = \(", '\\g<0>"toy", ', registry.read_text()))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fork"))

    pack = write_pack(project / "mine", run="test ! -e notes.txt && echo 42 widgets/s")
    write(project, {"stacks/Pulumi.third.yaml": "config:\n  card: RTX 4090\n  cloud: toy\n"})
    write(pack, {"notes.txt": toy.key})
    output = fab(project, "run", "--pack", pack, "--stacks", "third", "--yes")
    [run], [box] = records(project), toy.ledger
    assert (rates(run), box.request["kind"], box.ended_by) == ([42], "big-green", "account")
    assert "notes.txt" in output


def test_a_third_clouds_watchdog_ends_its_pod(toy):
    card = msgspec.structs.replace(need().card, sold_on={"toy": module.VENDOR.cards["rtx4090"]})
    cloud, wanted = module.Toy(), spec(toy, need=msgspec.structs.replace(need(), card=card), deadline=time.time())
    box = toy.find(cloud.create(cloud.offers(wanted.need)[0], wanted).id)
    assert wait_for(lambda: box.ended_by) == "pod"


def test_the_start_script_knows_no_cloud_and_the_registry_imports_none(checkout):
    code = [line for line in (checkout / "docker" / "start.sh").read_text().splitlines() if line.strip()[:1] != "#"]
    assert not re.search("runpod|vast|CONTAINER_", "\n".join(code), re.IGNORECASE)
    probe = "import sys, gpubench.infra.config.settings; sys.exit('requests' in sys.modules)"
    subprocess.run([sys.executable, "-c", probe], check=True)
