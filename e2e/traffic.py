"""Continuous streaming load on a pipeline, and stages that say who served it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from e2e.product import openai_client, pipeline, python_stage

STAGES = """
import asyncio
import os

from omnistage import Engine, Text


class Sign(Engine):
    '''Passes its input on, a word at a time, and adds `mark@pod`.'''

    def __init__(self, mark, seconds=0.0, pause=0.0, loads=True):
        self.mark, self.seconds, self.pause, self.loads = mark, seconds, pause, loads

    async def setup(self):
        if not self.loads:
            await asyncio.Event().wait()

    async def generate(self, request):
        async for chunk in request.input:
            for word in chunk.text.split():
                yield Text(f"{word} ")
                await asyncio.sleep(self.pause)
        await asyncio.sleep(self.seconds)
        yield Text(f"{self.mark}@{os.uname().nodename} ")
"""
QUESTION = "one two three four"


def signer(name, mark=None, options=None, **fields):
    return python_stage(name, "Sign", {"mark": mark or name, **(options or {})}, **fields)


def chain(*stages, **spec):
    """The pipeline `p`, in which each stage reads the one before it."""
    names = ["request", *(stage["name"] for stage in stages)]
    linked = [stage | {"inputs": [name]} for stage, name in zip(stages, names, strict=False)]
    return pipeline("p", *linked[:-1], linked[-1] | {"output": "text"}, **spec)


def signatures(client):
    """Asks once. Returns the pod of each mark, in the order of the stages."""
    stream = client.chat.completions.create(
        model="p", messages=[{"role": "user", "content": QUESTION}], stream=True
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
    assert text.startswith(f"{QUESTION} "), text
    return dict(word.split("@") for word in text.removeprefix(QUESTION).split())


@contextmanager
def traffic(cluster, namespace, clients):
    """Yields the list of answers so far. Nothing is tried again, and no request may fail."""
    answers, failures, done = [], [], threading.Event()

    def keep_asking(client):
        while not done.is_set():
            try:
                answers.append(signatures(client))
            except Exception as error:
                failures.append(f"{error!r} from {error.__cause__!r}")
                done.wait(0.5)

    with (
        openai_client(cluster, namespace, "p", timeout=180) as client,
        ThreadPoolExecutor(clients) as threads,
    ):
        for _ in range(clients):
            threads.submit(keep_asking, client)
        try:
            yield answers
        finally:
            done.set()
    assert not failures, f"{len(failures)} failed and {len(answers)} did not: {failures[:3]}"
