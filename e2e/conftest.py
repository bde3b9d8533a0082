import os
import re
import secrets
from contextlib import nullcontext
from pathlib import Path

import pytest

from e2e.cluster.kind import kind_cluster
from e2e.cluster.launch import local_cluster
from e2e.product import operator  # noqa: F401


@pytest.fixture(scope="session")
def cluster():
    kind = os.environ.get("OMNISTAGE_E2E_KIND")
    with nullcontext(kind_cluster(Path(kind))) if kind else local_cluster() as running:
        yield running


@pytest.fixture
def namespace(cluster, request):
    """A new namespace that enforces the `restricted` Pod Security Standard."""
    words = re.sub("[^a-z0-9]+", "-", request.node.name.lower().removeprefix("test_"))
    name = f"{words[:30].strip('-')}-{secrets.token_hex(2)}"
    metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    cluster.apply(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    cluster.wait_for(lambda: cluster.get(name, "serviceaccount", "default"), what="the service account")
    yield name
    cluster.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when != "teardown" and (cluster := item.funcargs.get("cluster")):
        report.sections.append(("cluster", cluster.describe()))
    return report
