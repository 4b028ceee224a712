"""`pulumi-resource-gpubench`: the gRPC face of `resources`."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf import empty_pb2, json_format, struct_pb2
from pulumi.runtime.proto import engine_pb2, engine_pb2_grpc, plugin_pb2, provider_pb2, provider_pb2_grpc

from gpubench import __version__
from gpubench.errors import GpubenchError
from gpubench.infra.pulumi.resources import LeaseResource, PodResource, Properties
from gpubench.text import printable

KINDS = {"gpubench:index:Lease": LeaseResource, "gpubench:index:Pod": PodResource}


class Provider(provider_pb2_grpc.ResourceProviderServicer):
    def __init__(self, engine_address: str) -> None:
        self.engine = engine_pb2_grpc.EngineStub(grpc.insecure_channel(engine_address, [("grpc.enable_http_proxy", 0)]))
        self.parent = os.getppid()
        self.stopping = threading.Event()

    def orphaned(self) -> bool:
        return os.getppid() != self.parent

    def GetPluginInfo(self, request: Any, context: Any) -> Any:
        return plugin_pb2.PluginInfo(version=__version__)

    def Configure(self, request: Any, context: Any) -> Any:
        return provider_pb2.ConfigureResponse()

    def Check(self, request: Any, context: Any) -> Any:
        return provider_pb2.CheckResponse(inputs=request.news)

    def Diff(self, request: Any, context: Any) -> Any:
        with self._resource(request, context) as resource:
            change = resource.diff(_plain(request.olds), _plain(request.news))
        if change == "none":
            return provider_pb2.DiffResponse(changes=provider_pb2.DiffResponse.DIFF_NONE)
        replaces = ["settings"] if change == "replace" else []
        return provider_pb2.DiffResponse(
            changes=provider_pb2.DiffResponse.DIFF_SOME, replaces=replaces, deleteBeforeReplace=True, stables=["tag"]
        )

    def Create(self, request: Any, context: Any) -> Any:
        with self._resource(request, context) as resource:
            state = resource.create(_plain(request.properties))
        return provider_pb2.CreateResponse(id=state["tag"], properties=_struct(state))

    def Update(self, request: Any, context: Any) -> Any:
        with self._resource(request, context) as resource:
            state = resource.update(_plain(request.olds), _plain(request.news))
        return provider_pb2.UpdateResponse(properties=_struct(state))

    def Read(self, request: Any, context: Any) -> Any:
        with self._resource(request, context) as resource:
            state = resource.read(_plain(request.properties))
        if state is None:
            return provider_pb2.ReadResponse()
        return provider_pb2.ReadResponse(id=request.id, properties=_struct(state), inputs=request.inputs)

    def Delete(self, request: Any, context: Any) -> Any:
        """Ctrl-C only leaves a long download to the guard: whoever presses it does not want the pod to live on."""
        with self._resource(request, context) as resource:
            resource.delete(_plain(request.properties))
        return empty_pb2.Empty()

    def Cancel(self, request: Any, context: Any) -> Any:
        self.stopping.set()
        return empty_pb2.Empty()

    @contextlib.contextmanager
    def _resource(self, request: Any, context: Any) -> Iterator[Any]:
        def say(text: str) -> None:
            severity = engine_pb2.WARNING if "Warning: " in text[:30] else engine_pb2.INFO
            message = _harmless(text.removeprefix("Warning: "))
            with contextlib.suppress(grpc.RpcError):  # the CLI may be dead, and the work must go on
                self.engine.Log(engine_pb2.LogRequest(severity=severity, message=message, urn=request.urn), timeout=2)

        kind = KINDS[request.urn.split("::")[2].split("$")[-1]]
        try:
            yield kind(say, lambda: self.stopping.is_set() or self.orphaned())
        except (GpubenchError, OSError) as error:
            context.abort(grpc.StatusCode.UNKNOWN, _harmless(str(error))[:2000])


def _plain(properties: struct_pb2.Struct) -> Properties:
    return dict(json_format.MessageToDict(properties))


def _struct(properties: Properties) -> struct_pb2.Struct:
    return json_format.ParseDict(properties, struct_pb2.Struct())


def _harmless(text: str) -> str:
    """A host's words must steer neither the terminal nor Pulumi's own colour codes."""
    return printable(text).replace("<{%", "<{ %")


def main() -> None:
    addresses = [each for each in sys.argv[1:] if not each.startswith("-")]
    if not addresses:
        sys.exit("Pulumi starts this plugin itself. Try: pulumi preview -s local")
    provider, workers = Provider(addresses[-1]), ThreadPoolExecutor(4)
    signals: list[int] = []
    for each in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(each, lambda number, _: signals.append(number))
    server = grpc.server(workers)
    provider_pb2_grpc.add_ResourceProviderServicer_to_server(provider, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    # Newer CLIs dismiss a plugin with SIGINT, and wait 5 s for it.
    while not signals and not provider.orphaned():
        time.sleep(0.05)
    # A create now ends its pod and a delete runs to its end; then nothing is left of us.
    provider.stopping.set()
    workers.shutdown()
    os._exit(0)
