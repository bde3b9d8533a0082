import pytest_asyncio

from tests.models.engine.driving import running

BOTH = {"enable-prompt-embeds": True}


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def engine():
    """With no other stage's chunks in its input, a `decode` stage is a whole engine."""
    flags = {"tool-call-parser": "hermes", "worker-extension-cls": "tests.models.engine.probe.Probe"}
    async with running("decode", **BOTH, **flags) as started:
        yield started


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def prefill():
    async with running("prefill", **BOTH, **{"max-num-batched-tokens": 200}) as started:
        yield started
