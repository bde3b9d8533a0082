"""Graphs of users' own stages, under load."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.product import ask, code, openai_client, pipeline, python_stage, wait_ready

pytestmark = [pytest.mark.usefixtures("operator"), pytest.mark.timeout(300)]

STAGES = """
import asyncio
import os

from omnistage import Engine, Text


class Words(Engine):
    async def generate(self, request):
        async for chunk in request.input:
            for word in chunk.text.split():
                yield Text(word)
                await asyncio.sleep(0.01)  # so that the requests interleave


class Upper(Engine):
    async def generate(self, request):
        yield Text(os.environ["POD"])
        async for chunk in request.input:
            yield Text(chunk.text.upper())


class Reverse(Engine):
    def generate(self, request):
        for chunk in request.input:
            yield Text(chunk.text[::-1])


class Join(Engine):
    async def generate(self, request):
        pod, *upper = [chunk.text async for chunk in request.inputs["upper"]]
        reverse = [chunk.text async for chunk in request.inputs["reverse"]]
        for left, right in zip(upper, reverse, strict=True):
            yield Text(f"{left}/{right} ")
        yield Text(pod)
"""


def test_a_diamond_with_two_replicas_answers_fifty_requests_at_once(cluster, namespace):
    pod_name = {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    diamond = pipeline(
        "diamond",
        python_stage("words", "Words"),
        python_stage("upper", "Upper", inputs=["words"], replicas=2, maxConcurrency=4, env=[pod_name]),
        python_stage("reverse", "Reverse", inputs=["words"]),
        python_stage("join", "Join", inputs=["upper", "reverse"], output="text"),
    )
    cluster.apply(namespace, code(STAGES), diamond)
    wait_ready(cluster, namespace, "diamond", timeout=180)

    questions = [[f"q{number}w{index}" for index in range(3 + number % 7)] for number in range(50)]
    with openai_client(cluster, namespace, "diamond") as client, ThreadPoolExecutor(50) as threads:
        answers = list(threads.map(lambda words: ask(client, "diamond", " ".join(words)).split(), questions))

    expected = [[f"{word.upper()}/{word[::-1]}" for word in words] for words in questions]
    assert [answer[:-1] for answer in answers] == expected
    pods = cluster.get(namespace, "pods", "-l", "omnistage.io/stage=upper")["items"]
    assert len(pods) == 2
    assert {answer[-1] for answer in answers} == {pod["metadata"]["name"] for pod in pods}
