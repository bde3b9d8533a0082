import pytest

from tests.models.examples import example
from tests.running import up


@pytest.fixture(scope="package")
def voice(tmp_path_factory):
    """One pipeline for all of these tests: its engines take a minute to start."""
    with up(example("voice", tmp_path_factory), timeout=600) as pipeline:
        yield pipeline


@pytest.fixture(scope="package")
def client(voice):
    return voice.client.with_options(timeout=180, max_retries=0)
