"""Pulumi CLIs other than the one that set-up wrapped."""

import signal
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import yaml
from pulumi.runtime.proto import provider_pb2, provider_pb2_grpc

from gpubench.errors import GpubenchError
from gpubench.infra.pulumi import program


def test_it_declines_the_handshake_and_leaves_when_it_is_interrupted(runpod):
    """By its source, Pulumi 3.260 waits 5 s for it after each preview and update, and only then kills it."""
    engine = runpod.env()["RUNPOD_API_BASE_URL"].removeprefix("http://")  # never called
    command = [Path(sys.executable).with_name("pulumi-resource-gpubench"), "--logtostderr", "-v=9", engine]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as plugin:
        try:
            address = f"127.0.0.1:{int(plugin.stdout.readline())}"
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                stub = provider_pb2_grpc.ResourceProviderStub(channel)
                for call, request in [
                    (stub.Handshake, provider_pb2.ProviderHandshakeRequest()),
                    (stub.CheckConfig, provider_pb2.CheckRequest()),
                    (stub.DiffConfig, provider_pb2.DiffRequest()),
                ]:
                    with pytest.raises(grpc.RpcError) as declined:
                        call(request)
                    assert declined.value.code() == grpc.StatusCode.UNIMPLEMENTED
            plugin.send_signal(signal.SIGINT)
            assert plugin.wait(20) == 0
        finally:
            plugin.kill()


def test_a_cli_whose_state_lies_under_another_home_rents_nothing(project, monkeypatch):
    program._check_state(project)
    monkeypatch.delenv("PULUMI_BACKEND_URL")
    with pytest.raises(GpubenchError, match="where `fab` does not look"):
        program._check_state(project)


def test_a_lock_file_above_the_project_cannot_choose_its_python(project):
    """Without a toolchain, Pulumi 3.260 looks upwards for uv.lock and poetry.lock."""
    options = yaml.safe_load((project / "Pulumi.yaml").read_text())["runtime"]["options"]
    assert options == {"toolchain": "pip", "virtualenv": ".venv"}
