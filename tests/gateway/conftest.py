from pathlib import Path

import pytest

from tests.running import up


@pytest.fixture(scope="package")
def toy():
    with up(Path(__file__).with_name("pipeline.yaml")) as running:
        yield running


@pytest.fixture
def client(toy):
    return toy.client
