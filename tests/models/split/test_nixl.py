"""`make test-nixl`."""

import pytest

from tests.models.nodes.pipelines import check_answer, split, written
from tests.running import up

pytestmark = [pytest.mark.models, pytest.mark.long, pytest.mark.timeout(1200)]


def test_the_connectors_name_is_enough_to_move_a_cache(tmp_path):
    flags = {"kv-transfer-config": {"kv_connector": "NixlConnector"}}
    with up(written(tmp_path, *split(flags=flags)), timeout=900) as running:
        usage = check_answer(running.client).usage
        assert usage.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 1
        # A load that fails is computed again, and would give the same answer.
        assert "NIXL transfer failure" not in running.log
        assert "KV load failure" not in running.log
