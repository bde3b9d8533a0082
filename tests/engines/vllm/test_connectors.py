"""What is filled in for vLLM's own KV connectors."""

import os
import socket
import sys
from unittest import mock

import pytest

from omnistage.engines.vllm.disaggregation.connectors import NIXL_HOST_VARIABLE, NIXL_PORTS, with_kv_role
from omnistage.engines.vllm.disaggregation.nixl import prepare_nixl
from omnistage.engines.vllm.faults import SetupError

FLAG = "kv-transfer-config"
NAMED = {"kv_connector": "NixlConnector"}


@pytest.mark.parametrize(
    ("args", "role", "added"),
    [
        ({FLAG: NAMED}, "prefill", {FLAG: NAMED | {"kv_role": "kv_producer"}}),
        ({FLAG: '{"kv_connector": "NixlConnector"}'}, "decode", {FLAG: NAMED | {"kv_role": "kv_consumer"}}),
        ({f"{FLAG}.kv_connector": "NixlConnector"}, "decode", {f"{FLAG}.kv-role": "kv_consumer"}),
        ({FLAG: NAMED | {"kv_role": "kv_both"}}, "decode", {}),
        ({FLAG: "{"}, "decode", {}),
        ({FLAG: NAMED}, None, {}),
        ({}, "decode", {}),
    ],
)
def test_the_stages_role_is_the_connectors(args, role, added):
    assert with_kv_role(args, role) == args | added


def test_in_a_pod_nixl_keeps_to_the_ports_that_are_opened(tmp_path, monkeypatch):
    with mock.patch.dict(sys.modules, nixl=None), pytest.raises(SetupError, match="needs the package `nixl`"):
        prepare_nixl()
    (tmp_path / "nixl.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def prepared():
        with mock.patch.dict(os.environ, {NIXL_HOST_VARIABLE: "127.0.0.1"}):
            prepare_nixl()
            ucx = os.environ["UCX_TCP_PORT_RANGE"].split("-")
            return [int(port) for port in (os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"], *ucx)]

    first = prepared()
    with socket.create_server(("127.0.0.1", first[0])):
        second = prepared()
    assert first[0] < second[0] < second[1]
    assert {*first, *second} <= set(NIXL_PORTS)
