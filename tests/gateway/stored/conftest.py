import os
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from omnistage.spec.configs import API_KEYS_VARIABLE
from tests.running import up


@contextmanager
def serving(folder):
    """Each request has a connection of its own, so that both gateways get some."""
    (keys := folder / "keys").write_text("first\nsecond\n")
    file, env = Path(__file__).with_name("pipeline.yaml"), os.environ | {API_KEYS_VARIABLE: str(keys)}
    with up(file, env=env, flags=[f"--data-dir={folder / 'data'}"]) as running:
        options = {"limits": httpx.Limits(max_keepalive_connections=0), "timeout": 60}
        with httpx.Client(base_url=running.url, headers={"Authorization": "Bearer first"}, **options) as http:
            running.http, running.data = http, folder / "data" / "studio"
            closing = {"Connection": "close"}
            running.client = running.client.with_options(api_key="first", default_headers=closing)
            yield running


@pytest.fixture(scope="package")
def studio(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("studio")) as running:
        yield running
