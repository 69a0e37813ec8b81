"""Acts out what the Compose file and the Kubernetes manifests ask for, with the values that they have."""

import json
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from stage import PACKAGING, Container, Stage, eventually

NAMESPACE = "shop"
DOMAIN = f"{NAMESPACE}.svc.cluster.local"


def rows(admin: Container, *arguments: str) -> list[Any]:
    run = admin.run("--format", "json", *arguments)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


@contextmanager
def writing(admin: Container, cache: str, *flags: str) -> Iterator[None]:
    """Puts rows meanwhile. None may fail, and all must be there afterwards."""
    rows(admin, "cache", "create", cache, "--columns", "id int", "--key", "id", *flags)
    stop, errors = threading.Event(), list[str]()

    def write() -> None:
        while len(errors) < 10_000 and not stop.wait(0.05):
            put = admin.run("put", cache, json.dumps({"id": len(errors)}))
            errors.append(put.stderr if put.returncode else "")

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        stop.set()
        writer.join()
    assert set(errors) == {""}
    assert sorted(row["id"] for row in rows(admin, "scan", cache)) == list(range(len(errors)))


def restart_in_every_way(
    stage: Stage, nodes: list[Container], admin: Container, is_ready: Callable[[Container], bool], grace_seconds: int
) -> None:
    # Rows that are only in memory show whether a node was really ready when the next one stopped.
    with writing(admin, "fleeting", "--memory-only", "--backups", "1"):
        for node in reversed(nodes):
            assert stage.remove(node, grace_seconds) == 0
            stage.start(node)
            eventually(partial(is_ready, node), "a restarted node's being ready")
    with writing(admin, "lasting"):
        stage.remove(nodes[0], 0)
        stage.start(nodes[0])
        eventually(lambda: all(map(is_ready, nodes)), "a killed node's being ready")

    before = rows(admin, "sql", "select count(*) from lasting")
    rows(admin, "cache", "drop", "fleeting", "--yes")
    for node in nodes:
        stage.remove(node, 0)
    for node in nodes:
        stage.start(node)
    eventually(lambda: all(map(is_ready, nodes)), "a cluster at new addresses")
    assert rows(admin, "sql", "select count(*) from lasting") == before


def test_compose(tmp_path: Path) -> None:
    services = yaml.safe_load((PACKAGING / "compose.yaml").read_text())["services"]
    with closing(Stage(tmp_path, ["."])) as stage:

        def container(name: str) -> Container:
            service = services[name]
            mounts = {mount.split(":")[1]: stage.volume(mount.split(":")[0]) for mount in service["volumes"]}
            return Container([name], service.get("command", []), service.get("environment", {}), mounts)

        def is_healthy(node: Container) -> bool:
            return node.probe(services[node.names[0]]["healthcheck"]["test"][1:])

        assert stage.create(container("certs")).run().returncode == 0
        nodes, admin = [container(name) for name in services["admin"]["depends_on"]], stage.create(container("admin"))
        for node in nodes:
            stage.start(node)
        eventually(lambda: admin.run().returncode == 0, "`init`")
        eventually(lambda: all(map(is_healthy, nodes)), "health")
        restart_in_every_way(stage, nodes, admin, is_healthy, int(services["n1"]["stop_grace_period"].rstrip("s")))


def pod(stage: Stage, spec: Any, name: str, names: list[str], zone: str) -> Container:
    (container,), variables = spec["containers"], dict[str, str]()
    fields = {"name": name, "namespace": NAMESPACE, "labels['topology.kubernetes.io/zone']": zone}
    for variable in container["env"]:
        if "valueFrom" in variable:
            value = fields[variable["valueFrom"]["fieldRef"]["fieldPath"].removeprefix("metadata.")]
        else:
            value = re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], variable["value"])
        variables[variable["name"]] = value
    secrets = {volume["name"]: volume["secret"]["secretName"] for volume in spec["volumes"]}
    mounts = {mount["mountPath"]: stage.volume(secrets.get(mount["name"], name)) for mount in container["volumeMounts"]}
    return Container(names, container.get("args", []), variables, mounts)


def test_kubernetes(tmp_path: Path) -> None:
    found = {manifest["kind"]: manifest for manifest in yaml.safe_load_all((PACKAGING / "kubernetes.yaml").read_text())}
    stateful, service = found["StatefulSet"]["spec"], found["Service"]["metadata"]["name"]
    spec, labels = stateful["template"]["spec"], stateful["template"]["metadata"]["labels"]
    assert stateful["serviceName"] == service
    assert (
        found["Service"]["spec"]["selector"]
        == found["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]
        == labels
    )

    with closing(Stage(tmp_path, [DOMAIN, "svc.cluster.local", "cluster.local"])) as stage:
        subprocess.run([os.environ["WASMGRID"], "certs", stage.volume("certs")], check=True)
        for role in ("node", "admin"):
            shutil.copy(stage.volume("certs") / f"{role}.pem", stage.volume(f"wasmgrid-{role}"))

        def node(number: int, zone: str) -> Container:
            name = f"{found['StatefulSet']['metadata']['name']}-{number}"
            return pod(stage, spec, name, [f"{name}.{service}.{DOMAIN}", f"{service}.{DOMAIN}"], zone)

        def passes(probe: str, node: Container) -> bool:
            request, ports = spec["containers"][0][probe]["httpGet"], spec["containers"][0]["ports"]
            (port,) = (port["containerPort"] for port in ports if port["name"] == request["port"])
            return node.probe(["curl", "--fail", "--noproxy", "*", f"http://{node.address}:{port}{request['path']}"])

        def is_ready(node: Container) -> bool:
            return passes("readinessProbe", node)

        nodes = [node(number, f"zone-{number}") for number in range(stateful["replicas"])]
        admin = stage.create(pod(stage, found["Job"]["spec"]["template"]["spec"], "init", [], ""))
        # The first starts before the others have names. It is alive, but not ready, and cannot form a cluster alone.
        stage.start(nodes[0])
        eventually(lambda: passes("startupProbe", nodes[0]), "the start")
        assert (passes("livenessProbe", nodes[0]), is_ready(nodes[0])) == (True, False)
        assert admin.run().returncode != 0
        for later in nodes[1:]:
            stage.start(later)
        eventually(lambda: admin.run().returncode == 0, "`init`")
        eventually(lambda: all(map(is_ready, nodes)), "readiness")

        # Scaling up, on a machine that has no zone.
        nodes.append(node(len(nodes), ""))
        stage.start(nodes[-1])
        eventually(lambda: is_ready(nodes[-1]), "a new node's being ready")
        assert [row["zone"] for row in rows(admin, "status")] == ["zone-0", "zone-1", "zone-2", None]
        restart_in_every_way(stage, nodes, admin, is_ready, spec["terminationGracePeriodSeconds"])
