"""Stacks with and without Pulumi's engine, and runs to leave on their pods."""

import contextlib
import io
import json
import os
import signal
import sys
import threading
from unittest import mock

import msgspec

from gpubench.bench.cli import Gpubench
from gpubench.bench.tasks import namespace
from gpubench.infra.config import settings
from gpubench.infra.pulumi.resources import LeaseResource, PodResource
from gpubench.infra.remote import ssh
from gpubench.infra.rental import guard, rentals, store
from tests.bench.helpers import finish, start
from tests.standins.fixtures import wait_for

STAMP = "20270102T120000Z"
IMPATIENT = {"settleSeconds": 1}


class Stack:
    """The real resources, called in the order that Pulumi's engine calls them. It saves seconds a test."""

    def __init__(self, project, name):
        self.project, self.name = project, name
        self.said, self.state, self.stop = [], {}, threading.Event()
        self.leases, self.pods = (kind(self.said.append, self.stop.is_set) for kind in (LeaseResource, PodResource))

    def up(self, **overrides):
        chosen = json.loads(msgspec.json.encode(settings.load(self.project, self.name, overrides)))
        if "lease" not in self.state:
            inputs = {"stack": self.name, "clouds": chosen["cloud"], "settleSeconds": chosen["settleSeconds"]}
            self.state["lease"] = self.leases.create(inputs)
        inputs = {"tag": self.state["lease"]["tag"], "stack": self.name, "settings": chosen}
        change = self.pods.diff(self.state["pod"], inputs) if "pod" in self.state else "create"
        if change == "replace":
            self.pods.delete(self.state["pod"])
            del self.state["pod"]
        if change != "none":
            old = self.state.get("pod")
            self.state["pod"] = self.pods.update(old, inputs) if old else self.pods.create(inputs)
        return change

    def destroy(self):
        for name, resource in (("pod", self.pods), ("lease", self.leases)):
            if name in self.state:
                resource.delete(self.state[name])
                del self.state[name]

    @property
    def lease(self):
        return store.load(self.state["lease"]["tag"])

    @property
    def rental(self):
        return rentals.find(self.name, self.project)

    @property
    def output(self):
        return "\n".join(self.said)

    @property
    def results(self):
        return self.project / "results" / self.name


def on_pod(rental, script):
    with rental.connect() as connection:
        code, text = ssh.run(connection, f"cd '{rental.root}' && {script}")
    assert code == 0, text
    return text


def leave_run(rental, stamp=STAMP, finished=True, then="true"):
    """A run as the harness leaves it. `then` runs in its folder, before it ends."""
    status, origin = "complete" if finished else "running", {"pod_id": rental.attempt.pod_id}
    record = json.dumps({"format": 1, "status": status, "rental": origin, "measurements": []})
    lock = f"exec 9>order.json && '{sys.executable}' -S -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'"
    alive = f"(cd jobs/{stamp} && {lock}; setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $! >pid)"
    job = f"echo 0 >jobs/{stamp}/rc" if finished else alive
    files = f"echo '{record}' >run.json && echo 'gate: PASS' >log.txt && {then}"
    rental.started(stamp)
    on_pod(rental, f"mkdir -p jobs/{stamp} draft runs && (cd draft && {files}) && {job} && mv draft runs/{stamp}")
    rental.started(stamp)


def kill_guard(lease):
    os.kill(wait_for(lambda: guard.pid(lease)), signal.SIGKILL)
    wait_for(lambda: not guard.pid(lease))


def alter(lease, **values):
    """Set fields of the lease's newest pod, as no event would."""
    lease.change(lambda lease: lease.attempts.append(msgspec.structs.replace(lease.attempts.pop(), **values)))


def bring_deadline(lease, seconds):
    """For the guard alone: the pod is not told."""
    alter(lease, deadline=lease.now() + seconds, published=lease.now() + seconds)


def task(*words, code=0):
    """A task's output, from this process."""
    output, status = io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), mock.patch.dict(os.environ):
        try:
            Gpubench(namespace=namespace).run(["gpubench", *map(str, words)])
        except SystemExit as exit:
            status = exit.code
    assert status == code, output.getvalue()
    return output.getvalue()


def pulumi(project, *words, code=0):
    return finish(start(project, "pulumi", *words), code)


def set_up_stack(project, name, **values):
    """Create the stack, with these lines added to its file."""
    with settings.stack_file(project, name).open("a") as file:
        file.writelines(f"  gpubench:{key}: {json.dumps(value)}\n" for key, value in values.items())
    pulumi(project, "stack", "init", "--no-select", name)


def resources_in_state(project, name):
    deployment = json.loads(pulumi(project, "stack", "export", "--stack", name))["deployment"]
    return sorted(each["type"] for each in deployment.get("resources", []) if each["type"].startswith("gpubench:"))
