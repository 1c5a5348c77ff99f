"""`finback serve` on a free port of loopback, and ways to call it, with the standard library."""

import http.client
import json
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PATIENCE_SECONDS = 120
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def wait_until(condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def ask(path: str, text: str, max_tokens: int, **more: Any) -> dict[str, Any]:
    """The same question in the words of any of the four APIs."""
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens, **more}
    if path == COMPLETIONS:
        return {"prompt": text, "max_tokens": max_tokens, **more}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, **more}


def http_request(path: str, body: Any) -> bytes:
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    return head.encode() + content


def reply_on(connection: socket.socket) -> http.client.HTTPResponse:
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def events_of(reply: http.client.HTTPResponse) -> Iterator[Any]:
    """Each event's data, which must agree with its name. [DONE] stays a string."""
    name = None
    for line in reply:
        field, _, value = line.decode().rstrip("\n").partition(": ")
        if field == "event":
            name = value
        elif field == "data":
            data = value if value == "[DONE]" else json.loads(value)
            assert name is None or data["type"] == name
            yield data


class Client:
    """Calls whatever listens at a port of loopback."""

    port: int

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)

    def begin(self, path: str, body: Any) -> socket.socket:
        """Sends a request, and leaves its reply unread."""
        connection = self.connect()
        connection.sendall(http_request(path, body))
        return connection

    def open(
        self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        usual = {"Connection": "close", "Content-Type": "application/json"}
        connection.request(method, path, content, usual | (headers or {}))
        return connection.getresponse()

    def call(self, path: str, body: Any = None, **options: Any) -> tuple[int, Any]:
        """A POST, or without a body a GET. Returns the status and the JSON."""
        with self.open("GET" if body is None else "POST", path, body, **options) as reply:
            return reply.status, json.load(reply)

    def answer(self, path: str, body: Any = None) -> Any:
        status, reply = self.call(path, body)
        assert status == 200, reply
        return reply

    def stream(self, path: str, body: dict[str, Any]) -> list[Any]:
        with self.open("POST", path, {**body, "stream": True}) as reply:
            assert reply.status == 200, reply.read()
            return list(events_of(reply))

    def metric(self, name: str, label: str = "") -> float:
        with self.open("GET", "/metrics") as reply:
            lines = reply.read().decode().splitlines()
        (line,) = (line for line in lines if line.startswith(name + "{") and label in line)
        return float(line.split()[-1])


class Server(Client):
    """A context manager. On leaving, the server must shut down cleanly, sanitizers included."""

    def __init__(
        self, program: Path, model: Path | str, *flags: Any, launcher: Any = (), **popen: Any
    ):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._command, self._flags = [*launcher, program, "serve", "-m", model], flags
        self._popen, self.port = popen, 0
        self.start()

    def start(self) -> None:
        """After `kill`, at the same port."""
        command = [str(word) for word in (*self._command, "--port", self.port, *self._flags)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, **self._popen)
        wait_until(lambda: "Serving" in self.log or self.process.poll() is not None)
        found = re.search(r"Serving .* at (http://\S+:(\d+))", self.log)
        assert found, self.log
        self.url, self.port = found[1], int(found[2])

    def resident_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1000

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        try:
            self.process.send_signal(signal.SIGKILL if failure else signal.SIGTERM)
            status = self.process.wait(PATIENCE_SECONDS)
            assert failure or status == 0, self.log
        finally:
            self.process.kill()
            self._folder.cleanup()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")
