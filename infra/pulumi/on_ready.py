"""`onReady`: a user's command, run on the pod through pulumi-command.

It has a throwaway Pulumi project in the lease's folder. Were it in the stack itself, `destroy` would need
pulumi-command's plugin before it reached the pod, even with `retain_on_delete`.
"""

import shlex
import shutil
import sys
from collections.abc import Callable

from gpubench.errors import GpubenchError
from gpubench.infra.pulumi import process as pulumi_process
from gpubench.infra.rental.events import Prepared
from gpubench.infra.rental.rentals import Rental
from gpubench.infra.rental.state import Attempt
from gpubench.text import Say

_PROJECT = "name: gpubench-on-ready\nruntime: {name: python, options: {toolchain: pip}}\n"
# A local command that runs `ssh`: a remote one knows nothing of the user's SSH settings.
_PROGRAM = """
import os
from pulumi_command import local

local.Command("onReady", create=os.environ["GPUBENCH_ON_READY"])
"""


def is_due(attempt: Attempt, command: str | None) -> bool:
    return bool(command) and attempt.ready and attempt.on_ready != command


def run(rental: Rental, say: Say, cancelled: Callable[[], bool]) -> None:
    """Once a pod, and again if the command changes or failed."""
    lease, command = rental.lease, rental.lease.settings.on_ready
    if not is_due(rental.attempt, command):
        return
    say("Running onReady.")
    folder = lease.folder / "on-ready"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "Pulumi.yaml").write_text(_PROJECT)
    (folder / "__main__.py").write_text(_PROGRAM)
    env = {
        "PULUMI_BACKEND_URL": "file://.",
        "PULUMI_PYTHON_CMD": sys.executable,
        "GPUBENCH_ON_READY": shlex.join(rental.ssh_command(command)),
    }
    try:
        for words in (["stack", "init", "--no-select"], ["up", "--yes", "--skip-preview"]):
            pulumi_process.run(folder, *words, "--stack", "pod", env=env, cancelled=cancelled)
    except pulumi_process.PulumiFailed as error:
        raise GpubenchError(
            f"onReady failed. The pod is still up: `up` tries the command again, and `destroy` ends it. {error}"
        ) from None
    lease.apply(rental.attempt, Prepared(command))
