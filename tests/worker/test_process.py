import asyncio

import pytest

from omnistage import Engine, discovery
from omnistage.lifetime import Lifetime
from omnistage.spec.configs import WorkerConfig
from omnistage.transport.credentials import Credentials
from omnistage.worker import loading, process
from tests.simulation import pipeline_of


async def test_a_worker_whose_discovery_dies_exits_with_the_cause(monkeypatch):
    class Watch:
        def __init__(self, selector, on_change):
            pass

        async def run(self):
            raise KeyError("items")

    monkeypatch.setattr(discovery, "SliceWatch", Watch)
    monkeypatch.setattr(loading, "create_engine", lambda stage, site: Engine())
    pipeline = pipeline_of({"name": "a", "output": "text", "calls": ["b"]}, {"name": "b"})
    config = WorkerConfig.of(pipeline, pipeline.stages[0])
    worker = process.Worker(config, None, Credentials("p", b"secret", False), "a=b")
    with pytest.raises(KeyError, match="items"):
        await asyncio.wait_for(worker.run(Lifetime(None), "127.0.0.1", 0, 0), 30)
