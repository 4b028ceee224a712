"""What the Action says to GitHub: its log, its outputs, and one comment on the pull request."""

import itertools
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from gpubench.text import one_line

MAX_COMMENT_CHARS = 65_000  # GitHub takes 65,536
PAGE = 100
TIMEOUT_S = 30

_MAY_WRITE = ("OWNER", "MEMBER", "COLLABORATOR")


def event() -> dict[str, Any]:
    return dict(json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes()))


def append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8", errors="replace") as file:
        file.write(f"{text}\n")


def annotate(level: str, text: str) -> None:
    print(f"::{level}::{one_line(text).replace('%', '%25')}", flush=True)


@contextmanager
def commands_stopped() -> Iterator[None]:
    """The runner obeys lines of the log that start with `::`, and a pod may print such a line."""
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{token}::", flush=True)


def shortened(text: str, most: int) -> str:
    """Without the middle, since the verdict and the cost stand at the ends."""
    if len(text) <= most:
        return text
    head, tail = text[: most - 4200].rpartition("\n")[0], text[-4000:].partition("\n")[2]
    return f"{head}\n\n*Lines are left out here. The artifact's summary.md has all.*\n\n{tail}"


def comment(token: str, pull_request: int, key: str, text: str) -> None:
    """Writes over the earlier comment with this key, if there is one."""
    marker = f"<!-- gpubench {key} -->"
    issues = f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}/issues"
    # A case may be named `@someone`, which would notify them.
    body = {"body": f"{marker}\n" + shortened(text.replace("@", "@\u200b"), MAX_COMMENT_CHARS)}
    with requests.Session() as session:
        session.headers.update({"Authorization": f"Bearer {token}", "Accept": "application/vnd.github+json"})
        # Not a POST, which might make a second comment.
        retry = Retry(3, backoff_factor=0.5, status_forcelist=(500, 502, 503, 504), allowed_methods=("GET", "PATCH"))
        session.mount(issues, HTTPAdapter(max_retries=retry))
        comments = f"{issues}/{pull_request}/comments"
        if earlier := next((each for each in _listed(session, comments) if _is_ours(each, marker)), None):
            session.patch(f"{issues}/comments/{earlier['id']}", json=body, timeout=TIMEOUT_S).raise_for_status()
        else:
            session.post(comments, json=body, timeout=TIMEOUT_S).raise_for_status()


def _listed(session: requests.Session, url: str) -> Iterator[dict[str, Any]]:
    for page in itertools.count(1):
        reply = session.get(url, params={"per_page": PAGE, "page": page}, timeout=TIMEOUT_S)
        reply.raise_for_status()
        yield from reply.json()
        if "next" not in reply.links:
            return


def _is_ours(comment: dict[str, Any], marker: str) -> bool:
    """Anyone can type the marker, and could then edit the verdict that we wrote into their comment."""
    trusted = (comment.get("user") or {}).get("type") == "Bot" or comment.get("author_association") in _MAY_WRITE
    return trusted and (comment.get("body") or "").startswith(marker)
