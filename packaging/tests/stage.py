"""Stands in for a container engine: each process gets a network namespace, an address and the image's settings.

It runs inside the namespaces that `scripts/test-packaging` makes, whose only name server is its own.
"""

import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

PACKAGING = Path(__file__).parent.parent
GATEWAY = "10.0.0.1"
PATIENCE_SECONDS = 90
NUMBERS = itertools.count(2)


def instruction(name: str) -> str:
    """What follows the Dockerfile's last instruction of this kind."""
    text = (PACKAGING / "Dockerfile").read_text().replace("\\\n", " ")
    return str(re.findall(rf"^{name} (.*)$", text, re.MULTILINE)[-1])


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def eventually(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline, f"{what} never came about"
        time.sleep(0.1)


@dataclass
class Container:
    """What a manifest says of one. With no `arguments` it runs the image's."""

    names: list[str]
    arguments: list[str]
    variables: dict[str, str]
    mounts: dict[str, Path]
    network: str = ""
    address: str = ""
    process: subprocess.Popen[bytes] | None = field(default=None, repr=False)

    def command(self, arguments: list[str]) -> list[str]:
        """Runs the image's entry point with no capabilities, and no variable but its own."""
        settings = dict(item.split("=", 1) for item in shlex.split(instruction("ENV"))) | self.variables
        words = json.loads(instruction("ENTRYPOINT")) + (arguments or json.loads(instruction("CMD")))
        # The machine has no such folders, so each mount point stands for its volume.
        mount = re.compile(rf"^({'|'.join(self.mounts)})(?=/|$)")

        def located(text: str) -> str:
            return mount.sub(lambda found: str(self.mounts[found[1]]), text)

        variables = [f"{name}={located(value)}" for name, value in settings.items()]
        confined = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
        bare = ["env", "-i", f"PATH={Path(os.environ['WASMGRID']).parent}", *variables]
        return ["ip", "netns", "exec", self.network, *confined, *bare, *map(located, words)]

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = self.command(list(arguments) or self.arguments)
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    def probe(self, command: list[str]) -> bool:
        """Runs a command beside it."""
        run = subprocess.run(["ip", "netns", "exec", self.network, *command], capture_output=True, timeout=10)
        return run.returncode == 0


class Stage:
    """A bridge, with a name server that knows the containers that exist now."""

    def __init__(self, folder: Path, search: list[str]) -> None:
        self.folder, self.containers = folder, list[Container]()
        Path("/etc/resolv.conf").write_text(f"nameserver {GATEWAY}\nsearch {' '.join(search)}\noptions ndots:5\n")
        # Without an address of its own, a bridge takes that of one of its ports, which come and go.
        ip("link add switch address 02:00:00:00:00:01 up type bridge")
        ip(f"address add {GATEWAY}/24 dev switch")
        (folder / "hosts").touch()
        quiet = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"]
        serving = [f"--listen-address={GATEWAY}", "--bind-interfaces", f"--addn-hosts={folder / 'hosts'}"]
        self.names = subprocess.Popen(["dnsmasq", *quiet, *serving], stderr=subprocess.PIPE)
        self.await_names()

    def volume(self, name: str) -> Path:
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def create(self, container: Container) -> Container:
        number = next(NUMBERS)
        network = container.network = f"c{number}"
        container.address = f"10.0.0.{number}"
        ip(f"netns add {network}")
        ip(f"link add {network} up master switch type veth peer name eth0 netns {network}")
        for step in (f"address add {container.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {network} {step}")
        self.containers.append(container)
        self.publish()
        return container

    def start(self, container: Container) -> None:
        self.create(container)
        container.process = subprocess.Popen(container.command(container.arguments))

    def remove(self, container: Container, grace_seconds: int) -> int:
        """Ends it, at once if it gets no time, and returns its exit code. Its address and names go with it."""
        assert container.process
        if grace_seconds:
            container.process.terminate()
        else:
            container.process.kill()
        code = container.process.wait(grace_seconds or PATIENCE_SECONDS)
        ip(f"link delete {container.network}")
        self.containers.remove(container)
        self.publish()
        return code

    def close(self) -> None:
        for process in [*(container.process for container in self.containers), self.names]:
            if process:
                process.kill()
                process.wait()
        ip("link delete switch")

    def publish(self) -> None:
        lines = (f"{container.address} {name}\n" for container in self.containers for name in container.names)
        (self.folder / "hosts").write_text("".join(lines))
        self.names.send_signal(signal.SIGHUP)
        self.await_names()

    def await_names(self) -> None:
        assert self.names.stderr
        assert any(b"read " in line for line in self.names.stderr), "the name server has ended"
