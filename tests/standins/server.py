"""A small threaded HTTP server on loopback."""

import email.utils
import json
import threading
import time
import traceback
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    data: bytes

    @property
    def key(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    @property
    def json(self):
        return json.loads(self.data or "{}")


@dataclass
class Reply:
    status: int
    body: object = b""  # bytes go as they are, anything else as JSON
    headers: dict = field(default_factory=dict)
    endless: bool = False  # the connection stays open after the body


class Server:
    """Subclasses answer in `handle`; None closes the connection without a reply."""

    def __init__(self, clock=time.time, tls=None):
        self.clock = clock
        self.violations = []  # what the real service would not have sent or accepted, and our own exceptions
        self.closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self._http.handle_error = lambda *_: None  # clients are killed on purpose
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
            self.url = f"https://localhost:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        owner, url = self.server.owner, urlsplit(self.path)
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            reply = owner.handle(
                Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, data)
            )
        except Exception:
            owner.violations.append(traceback.format_exc())
            reply = Reply(500)
        if reply is None:
            return
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        headers = {"Date": email.utils.formatdate(owner.clock(), usegmt=True), "Content-Type": "application/json"}
        if not reply.endless:
            headers["Content-Length"] = len(body)
        self.send_response_only(reply.status)
        for name, value in (headers | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        if reply.endless:
            self.wfile.flush()
            owner.closing.wait(600)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def log_message(self, *_):
        pass
