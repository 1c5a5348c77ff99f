"""A fleet on loopback: a Valkey server, Finback's workers and the smg router."""

import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from serving import PATIENCE_SECONDS, Client, Server, wait_until

ROUTER = Path(sys.executable).with_name("smg")
STORE = shutil.which("valkey-server") or shutil.which("redis-server")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Program:
    """Another project's server. It is killed on leaving."""

    def __init__(self, port: int, *command: Any):
        self.port = port
        self._command = [str(word) for word in command]
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(lambda: listens(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self._command

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: Any) -> None:
        self.kill()


class Store(Program):
    """Valkey, or else Redis. It keeps nothing across a restart."""

    def __init__(self, program: Any = STORE):
        port = free_port()
        super().__init__(port, program, "--bind", "127.0.0.1", "--port", port, "--save", "")
        self.url = f"valkey://127.0.0.1:{port}"

    def command(self, line: str) -> str:
        """The first line of the reply."""
        with socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS) as connection:
            connection.sendall(f"{line}\r\n".encode())
            return connection.makefile().readline().strip()


class Router(Program, Client):
    """Ready once all its workers are. It looks at them every second, so that tests are short."""

    def __init__(self, workers: int, *flags: Any):
        port, self._workers = free_port(), workers
        flags += ("--host=127.0.0.1", f"--port={port}", "--log-level=error")
        flags += ("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}")
        flags += ("--disable-tokenizer-autoload", "--health-check-interval-secs=1")
        flags += ("--health-success-threshold=1", "--disable-circuit-breaker")
        super().__init__(port, ROUTER, "launch", *flags)
        wait_until(self.has_all_workers)

    def has_all_workers(self) -> bool:
        workers = self.answer("/workers")["workers"]
        return bool(sum(worker["is_healthy"] for worker in workers) == self._workers)


class Fleet(ExitStack):
    """One vision worker, two for prefill and two for decode. `serve` starts a server with flags."""

    def __init__(self, serve: Callable[..., Server]):
        super().__init__()
        with ExitStack() as started:
            self.store = started.enter_context(Store())

            def worker(role: str, *flags: str) -> Server:
                common = [f"--role={role}", f"--kv-store={self.store.url}", "--quiet"]
                return started.enter_context(serve(*common, "--served-model-name=tiny", *flags))

            self.vision = worker("vision")
            images = f"--vision-workers={self.vision.url}"
            self.prefill = [worker("prefill", images) for _ in range(2)]
            self.decode = [worker("decode", images) for _ in range(2)]
            flags = [word for each in self.prefill for word in ("--prefill", each.url)]
            flags += [word for each in self.decode for word in ("--decode", each.url)]
            flags += ["--pd-disaggregation", "--decode-policy=round_robin"]
            self.router = started.enter_context(Router(4, *flags))
            self.push(started.pop_all())
