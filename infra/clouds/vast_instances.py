"""What Vast.ai says of an instance, as a `Pod`."""

from typing import Annotated, Any

import msgspec

from gpubench.infra.clouds import http
from gpubench.infra.clouds.base import Pod, State
from gpubench.infra.clouds.http import Wire, amount, dig

SSH_PORT = 10022
STATES: dict[str, State] = {
    "running": "running",
    "frozen": "stopped",
    "stopped": "stopped",
    "exited": "dead",
    "offline": "dead",
    "unknown": "dead",
}
COUNTER_GB = 1024 / 1e9  # the unit of `inet_up_billed` and `inet_down_billed`, by users' bills; it is not documented

Id = Annotated[int, msgspec.Meta(gt=0)]


class Row(msgspec.Struct):
    """Only the id and the label have to be right: one odd instance must not make the account unlistable."""

    id: Id
    label: str | None
    actual_status: Any = None
    cur_state: Any = None
    intended_status: Any = None
    next_state: Any = None
    status_msg: Any = None
    image_runtype: Any = None
    dph_total: Any = None
    dph_base: Any = None
    disk_usage: Any = None
    inet_up_billed: Any = None
    inet_down_billed: Any = None
    inet_up_cost: Any = None
    inet_down_cost: Any = None
    start_date: Any = None
    public_ipaddr: Any = None
    ports: Any = None
    ssh_user: Any = None
    ssh_host: Any = None
    ssh_port: Any = None
    machine_id: Any = None
    host_id: Any = None
    gpu_frac: Any = None
    geolocation: Any = None


def pod(row: Row, wire: Wire) -> Pod:
    status, message = wire.text(row.actual_status, 40), wire.text(row.status_msg)
    state = STATES.get(status, "starting")
    if state == "starting" and "OCI runtime create failed" in message:
        state = "dead"
    elif row.cur_state == row.intended_status == row.next_state == "stopped":
        state = "stopped"
    user = wire.text(row.ssh_user) or "root"
    ours, launchers = (
        http.address(row.public_ipaddr, dig(row.ports, f"{port}/tcp", 0, "HostPort"), user) for port in (SSH_PORT, 22)
    )
    # An instance that was rented in SSH mode has Vast.ai's own server, and its proxy.
    proxy = http.address(row.ssh_host, row.ssh_port, user) if "ssh" in wire.text(row.image_runtype) else ()
    rate = amount(row.dph_total)
    progress = message, amount(row.disk_usage), amount(row.inet_down_billed)
    return Pod(
        id=str(row.id),
        name=wire.text(row.label),
        state=state,
        status=": ".join(filter(None, (status or "scheduling", message))),
        pull=" ".join(map(str, filter(None, progress))) if state == "starting" else "",
        usd_per_hour=rate,
        waived_usd_per_hour=min(amount(row.dph_base) or 0, rate or 0) if status == "loading" else 0.0,
        traffic_usd=_traffic_usd(row),
        created=amount(row.start_date),
        addresses=ours + launchers + proxy if state == "running" else (),
        machine=wire.machine(
            machine_id=row.machine_id, host_id=row.host_id, gpu_frac=row.gpu_frac, location=row.geolocation
        ),
    )


def _traffic_usd(row: Row) -> float | None:
    ways = (row.inet_up_billed, row.inet_up_cost), (row.inet_down_billed, row.inet_down_cost)
    return sum((amount(count) or 0) * COUNTER_GB * (amount(price) or 0) for count, price in ways) or None
