from collections.abc import Iterator

import pytest
import wasmgrid
from nodes import Nodes


@pytest.fixture(scope="session")
def nodes(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Nodes]:
    with Nodes(tmp_path_factory.mktemp("nodes")) as started:
        yield started


@pytest.fixture
def grid(nodes: Nodes) -> Iterator[wasmgrid.Grid]:
    """It is left with no cache, job or trigger."""
    with wasmgrid.connect(nodes.addresses, nodes.credentials) as connected:
        yield connected
        admin = connected.admin
        for trigger in admin.triggers():
            admin.drop_trigger(trigger["name"])
        for deployment in admin.deployments():
            admin.drop_deployment(deployment["name"])
        for name in reversed(admin.caches()):
            admin.drop_cache(name)
