from pathlib import Path

import pytest

from tests.running import up

VOICE = Path(__file__).parents[2] / "examples" / "voice.yaml"


@pytest.fixture(scope="package")
def client():
    """One pipeline for all of these tests: its engines take a minute to start."""
    with up(VOICE, timeout=600) as pipeline:
        yield pipeline.client.with_options(timeout=180, max_retries=0)
