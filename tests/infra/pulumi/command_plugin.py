"""A stand-in for pulumi-command's plugin, which Pulumi would download: it runs a Command's `create`."""

import subprocess

from pulumi.runtime.proto import plugin_pb2, provider_pb2

from gpubench.infra.pulumi import provider


class Command(provider.Provider):
    def GetPluginInfo(self, request, context):
        return plugin_pb2.PluginInfo(version="1.99.0")

    def Create(self, request, context):
        subprocess.run(request.properties["create"], shell=True, check=True)
        return provider_pb2.CreateResponse(id="command", properties=request.properties)


if __name__ == "__main__":
    provider.Provider = Command
    provider.main()
