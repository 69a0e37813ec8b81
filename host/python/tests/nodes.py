"""Three node processes on loopback, from the binary that WASMGRID names."""

import os
import random
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

NAMES = ("n1", "n2", "n3")


def wait_for(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


def _is_free(port: int) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


class Nodes:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.binary = os.environ["WASMGRID"]
        # From below the ports that the system hands to clients.
        ports = filter(_is_free, random.sample(range(10_000, 32_000), 50))
        self.addresses = [f"127.0.0.1:{next(ports)}" for _ in NAMES]
        self.credentials = folder / "certs" / "admin.pem"
        self.variables = {"WASMGRID_ADDRESS": ",".join(self.addresses), "WASMGRID_CREDENTIALS": str(self.credentials)}
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self.run("certs", self.credentials.parent)
        try:
            for name in NAMES:
                self.start(name)
            wait_for(lambda: self.attempt("init").returncode == 0)
            self.settle()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure: object) -> None:
        for name in list(self._running):
            self.kill(name)

    def start(self, name: str) -> None:
        """By variables alone, as in a container."""
        variables = {
            "WASMGRID_NAME": name,
            "WASMGRID_LISTEN": self.addresses[NAMES.index(name)],
            "WASMGRID_JOIN": ",".join(self.addresses),
            "WASMGRID_DATA": str(self.folder / name),
            "WASMGRID_CREDENTIALS": str(self.credentials.with_name("node.pem")),
            "WASMGRID_MAX_MEMORY": "4GiB",
        }
        with (self.folder / f"{name}.log").open("a") as log:
            self._running[name] = subprocess.Popen([self.binary, "node"], env=os.environ | variables, stderr=log)

    def kill(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.wait()

    def settle(self) -> None:
        wait_for(lambda: "3 nodes up, and every copy is in sync" in self.attempt("status").stderr)

    def attempt(self, *words: object) -> subprocess.CompletedProcess[str]:
        command, variables = [self.binary, *map(str, words)], os.environ | self.variables
        return subprocess.run(command, env=variables, cwd=self.folder, capture_output=True, text=True, timeout=300)

    def run(self, *words: object) -> str:
        done = self.attempt(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout
