"""GitHub's calls for the comments of a pull request, as its REST reference gives them."""

import re

from tests.standins.server import Reply, Server

BOT = {"user": {"login": "github-actions[bot]", "type": "Bot"}, "author_association": "NONE"}
STRANGER = {"user": {"login": "stranger", "type": "User"}, "author_association": "NONE"}


class GitHubStandIn(Server):
    repository, number, token = "team/kernels", 7, "ghs_standin5d1c07e2"

    def __init__(self):
        self.comments = []
        self.read_only = False
        super().__init__()

    def add(self, body, author=BOT):
        self.comments.append({"id": 1000 + len(self.comments), "body": body, **author})
        return self.comments[-1]

    def handle(self, request):
        if request.key != self.token:
            return Reply(401, {"message": "Bad credentials"})
        path = request.path.removeprefix(f"/repos/{self.repository}/issues/")
        if request.method == "GET" and path == f"{self.number}/comments":
            size, page = min(100, int(request.query.get("per_page", 30))), int(request.query.get("page", 1))
            more = {"Link": f'<{self.url}{request.path}?page={page + 1}>; rel="next"'}
            return Reply(
                200, self.comments[size * (page - 1) : size * page], more if self.comments[size * page :] else {}
            )
        if self.read_only:
            return Reply(403, {"message": "Resource not accessible by integration"})
        if len(request.json["body"]) > 65_536:
            return Reply(422, {"message": "Validation Failed"})
        if request.method == "POST" and path == f"{self.number}/comments":
            return Reply(201, self.add(request.json["body"]))
        if request.method == "PATCH" and (found := re.fullmatch(r"comments/(\d+)", path)):
            comment = self.comments[int(found[1]) - 1000]
            comment["body"] = request.json["body"]
            return Reply(200, comment)
        return Reply(404, {"message": "Not Found"})
