"""What the project's `pulumi` does once the CLI has succeeded, and a pod still bills."""

import pytest

from gpubench.infra.pulumi import after_destroy, cli, process
from gpubench.infra.rental import ending, guard
from gpubench.infra.rental.events import Reason
from tests.bench.helpers import write


@pytest.fixture
def after(runpod, stack, monkeypatch):
    monkeypatch.setattr(guard, "ensure", lambda lease: False)
    monkeypatch.setattr(process, "run", lambda *_: stack.name)  # the selected stack
    monkeypatch.setattr(cli, "clear", lambda *_: None)
    stack.up()
    tag = stack.lease.tag
    return lambda *words, folder=stack.project: after_destroy.main(["0", tag, str(folder), *words])


def test_only_a_destroy_of_this_program_ends_a_pod(after, runpod, project):
    write(project, {"website/Pulumi.yaml": "name: website\nruntime: python\n"})
    assert after("help", "destroy") == 0
    assert after("config", "set", "onReady", "docker compose down -v") == 0
    assert after("up", "-y", "-m", "down") == 0
    assert after("destroy", "-y", folder=project / "website") == 0
    assert after("-C", "website", "destroy", "-y") == 0
    assert runpod.billing()
    assert after("--color", "never", "-v", "3", "--non-interactive", "down", "-fy") == after_destroy.SUCCEED
    assert not runpod.billing()


def test_a_pod_that_is_left_draining_does_not_pass_for_destroyed(after, runpod, stack):
    ending.wish(stack.lease, Reason.LAST_RUN)
    assert after("destroy", "-y", "-s", stack.name) == after_destroy.SUCCEED
    assert not runpod.billing()
