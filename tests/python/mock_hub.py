"""A Hugging Face hub with one model, on loopback. Large files redirect to a second server."""

import hashlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

MODEL = "acme/tiny"
PAGE_SIZE = 4


@dataclass
class Request:
    on_cdn: bool
    path: str
    range: str | None
    authorization: str | None


def describe(name: str, content: bytes) -> dict:
    git_id = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": git_id}
    if name.endswith((".safetensors", ".bin")):
        sha256 = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(content), "pointerSize": 134}
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, code: int, body: bytes = b"", **headers):
        self.send_response(code)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        on_cdn = self.server is hub.cdn
        authorization = self.headers["Authorization"]
        hub.requests.append(Request(on_cdn, url.path, self.headers["Range"], authorization))
        action, _, revision = url.path.removeprefix(f"/api/models/{hub.model}/").partition("/")
        commit = hub.refs.get(unquote(revision), revision)

        if hub.token and not on_cdn and authorization != f"Bearer {hub.token}":
            self.reply(401)
        elif action == "revision" and commit in hub.commits:
            self.reply(200, json.dumps({"id": hub.model, "sha": commit}).encode())
        elif action == "tree" and commit in hub.commits:
            self.list_files(commit, int(parse_qs(url.query).get("cursor", [0])[0]))
        elif url.path.startswith(f"/{hub.model}/resolve/"):
            revision, name = map(unquote, url.path.split("/", 5)[4:])
            self.send_file(hub.refs.get(revision, revision), name, on_cdn)
        else:
            self.reply(404)

    do_HEAD = do_GET

    def list_files(self, commit: str, cursor: int):
        hub = self.server.hub
        entries = [describe(*file) for file in hub.commits[commit].items()]
        entries = [entry | hub.listing_edits.get(entry["path"], {}) for entry in entries]
        entries.append({"type": "directory", "path": "onnx", "size": 0, "oid": "0" * 40})
        end, headers = cursor + PAGE_SIZE, {}
        if end < len(entries):
            next_page = f"{hub.link_host}/api/models/{hub.model}/tree/{commit}?cursor={end}"
            headers["Link"] = f'<{next_page}>; rel="next"'
        self.reply(200, json.dumps(entries[cursor:end]).encode(), **headers)

    def send_file(self, commit: str, name: str, on_cdn: bool):
        hub = self.server.hub
        content = hub.commits[commit][name]
        entry = describe(name, content)
        etag = entry.get("lfs", entry)["oid"]
        if "lfs" in entry and not on_cdn:
            about = {"X_Repo_Commit": commit, "X_Linked_Etag": etag, "X_Linked_Size": len(content)}
            return self.reply(302, Location=address(hub.cdn) + self.path, **about)
        start = int((self.headers["Range"] or "0").removeprefix("bytes=").rstrip("-"))
        if name in hub.faults:
            return hub.faults[name](self, content, start)
        self.reply(206 if start else 200, content[start:], ETag=f'"{etag}"', X_Repo_Commit=commit)


def address(server: ThreadingHTTPServer) -> str:
    return f"http://127.0.0.1:{server.server_port}"


class MockHub:
    def __init__(self):
        self.model = MODEL
        self.commits: dict[str, dict[str, bytes]] = {}
        self.refs: dict[str, str] = {}
        self.requests: list[Request] = []
        self.token: str | None = None
        # By file: what to do instead of sending it, and what to change in its listing.
        self.faults: dict[str, Callable[[Handler, bytes, int], None]] = {}
        self.listing_edits: dict[str, dict] = {}
        self.front, self.cdn = self.serve(), self.serve()
        self.link_host = address(self.front)

    def serve(self) -> ThreadingHTTPServer:
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        server.hub, server.request_queue_size = self, 64
        server.handle_error = lambda *_: None  # Clients hang up on purpose.
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        return server

    def publish(self, files: dict[str, bytes], branch: str = "main") -> str:
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit], self.refs[branch] = files, commit
        return commit

    def close(self):
        for server in self.front, self.cdn:
            server.shutdown()
            server.server_close()
