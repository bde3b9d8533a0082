"""A cluster whose pods, Services and API server have IPv6 addresses only."""

import pytest

from e2e import product
from e2e.cluster.launch import local_cluster

SOURCE = """
from omnistage import Engine, Text

class Append(Engine):
    def __init__(self, word):
        self.word = word

    async def generate(self, request):
        async for chunk in request.input:
            yield Text(f"{chunk.text} {self.word}")
"""


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(ipv6=True) as running:
        yield running


@pytest.mark.timeout(400)
def test_a_pipeline_serves_over_ipv6(cluster, namespace):
    product.install_chart(cluster, "--create-namespace")
    first = product.python_stage("first", "Append", {"word": "over"})
    second = product.python_stage("second", "Append", {"word": "IPv6"}, inputs=["first"], output="text")
    cluster.apply(namespace, product.code(SOURCE), product.pipeline("six", first, second))
    product.wait_ready(cluster, namespace, "six")
    assert {piece["addressType"] for piece in cluster.get(namespace, "endpointslices")["items"]} == {"IPv6"}
    with product.openai_client(cluster, namespace, "six") as client:
        assert product.ask(client, "six", "hello") == "hello over IPv6"
