"""A place for `uploadUrl` to point at: it keeps what is PUT and gives it back on GET."""

from tests.standins.server import Reply, Server


class Intake(Server):
    def __init__(self, key="upload-key-5d1c07e2"):
        self.key = key
        self.files = {}  # by path
        self.refusal = None  # a status to answer everything with
        self.refused = 0
        super().__init__()

    def env(self):
        return {"GPUBENCH_UPLOAD_KEY": self.key}

    def handle(self, request):
        if self.refusal or request.key != self.key:
            self.refused += 1
            return Reply(self.refusal or 401)
        if request.method == "PUT":
            self.files[request.path] = request.data
            return Reply(201)
        return Reply(200, self.files[request.path]) if request.path in self.files else Reply(404)
