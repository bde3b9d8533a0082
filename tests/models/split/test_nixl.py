"""`make test-nixl`."""

import pytest

from tests.models.nodes.pipelines import NIXL, check_nixl, split, written
from tests.running import up

pytestmark = [pytest.mark.models, pytest.mark.long, pytest.mark.timeout(1200)]


def test_the_connectors_name_is_enough_to_move_a_cache(tmp_path):
    with up(written(tmp_path, *split(flags=NIXL)), timeout=900) as running:
        check_nixl(running.client, lambda: running.log)
