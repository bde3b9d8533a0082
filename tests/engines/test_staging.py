"""The connectors' ways off and onto a simulated GPU, and the flags that they cannot serve."""
# ruff: noqa: F811  (fixtures are imported)

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from omnistage import RequestError, Tensors
from omnistage.engines.vllm.disaggregation.handshake import Handshake, call
from omnistage.engines.vllm.disaggregation.headers import Prefilled
from omnistage.engines.vllm.disaggregation.ipc import IpcServer, Line
from omnistage.engines.vllm.faults import SetupError
from omnistage.transport.devices import PIECE_BYTES
from tests.engines.vllm.test_flags import parse
from tests.transport.test_pieces import cuda  # noqa: F401

pytestmark = pytest.mark.slow

BLOCKS, SHAPE = 40, (2, 16, 4096)  # three layers of these make 21 blocks a piece


@pytest.fixture
async def ipc():
    yield (ipc := IpcServer())
    ipc.close()


def test_a_pinned_buffer_is_lent_again_only_when_its_last_view_is_dropped(cuda):
    import torch

    from omnistage.engines.staging import POOL_BYTES, cuda_staging

    staging = cuda_staging(torch.device("cpu"))
    pool = staging.pinned.memory.numpy()
    views = [staging.host_buffer(100).reshape(10, 10)[2:].data for _ in range(POOL_BYTES // PIECE_BYTES + 2)]
    assert [np.shares_memory(view, pool) for view in views] == [True] * 8 + [False] * 2
    assert not any(np.shares_memory(views[0], other) for other in views[1:])
    del views[3]
    assert not np.shares_memory(staging.host_buffer(PIECE_BYTES + 1), pool)
    assert np.shares_memory(staging.host_buffer(PIECE_BYTES), pool)
    assert cuda.pinned_bytes == POOL_BYTES


def kv_rank(ipc, role):
    """The connector in a rank, over a cache whose order in memory is not its logical one."""
    import torch

    from omnistage.engines.vllm.disaggregation.kv_connector import StreamConnector

    config = mock.MagicMock()
    config.parallel_config.rank, config.kv_transfer_config.kv_role = 0, role
    config.kv_transfer_config.kv_connector_extra_config = {"ipc": ipc.path}
    config.compilation_config.static_forward_context[""].get_attn_backend().get_name.return_value = "any"
    connector = StreamConnector(config, None, mock.MagicMock(num_blocks=BLOCKS))
    cache = torch.zeros(3, BLOCKS, SHAPE[1], SHAPE[0], SHAPE[2], dtype=torch.bfloat16).transpose(2, 3)
    connector.register_kv_caches({str(place): layer for place, layer in enumerate(cache)})
    return connector, cache


async def test_kv_blocks_are_read_once_they_are_computed_and_written_once_they_are_zeroed(cuda, ipc):
    import torch

    from omnistage.engines.vllm.disaggregation.kv_connector import Transfer, Transfers

    (prefill, theirs), (decode, ours) = kv_rank(ipc, "kv_producer"), kv_rank(ipc, "kv_consumer")
    computed = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    sent, wanted = list(range(39, 9, -1)), list(range(30))
    with ipc.expect() as sending, ipc.expect() as receiving:
        for connector, transfer_id, blocks, step in (
            (prefill, sending.transfer_id, sent, lambda: theirs.copy_(computed)),
            (decode, receiving.transfer_id, wanted, lambda: ours.fill_(0)),
        ):
            connector.bind_connector_metadata(Transfers([Transfer("r", transfer_id, 0, blocks)]))
            with cuda.computing(cuda.Stream()):
                step()
                connector.start_load_kv(None)
        (source,), (target,) = await sending.first(1), await receiving.first(1)
        await target.send(await source.fetch_blocks(0, len(sent)))
        async with asyncio.timeout(30):
            while not decode.get_finished(set())[1]:
                await asyncio.sleep(0.01)
    loaded = ours.clone()
    cuda.synchronize()
    assert not decode.get_block_ids_with_load_errors()
    assert loaded[:, wanted].equal(computed[:, sent])
    assert ours.equal(loaded)


async def test_a_picture_s_embeddings_are_read_once_they_are_computed_and_not_in_the_engine_s_step(cuda, ipc):
    import torch

    from omnistage.engines.vllm.disaggregation.encoder_connector import Orders, StreamEncoderConnector

    config = mock.MagicMock()
    config.parallel_config.rank, config.model_config.dtype = 0, torch.float32
    config.ec_transfer_config.ec_connector_extra_config = {"ipc": ipc.path}
    connector, embeddings = StreamEncoderConnector(config, None), torch.zeros(5, 3)
    with ipc.expect() as calls:
        connector.bind_connector_metadata(Orders(send={"r": (calls.transfer_id, {"picture"})}))
        with cuda.computing(cuda.Stream()):
            connector.start_save_caches({"picture": embeddings.fill_(2)})
            connector.get_finished(set())
        (line,) = await calls.first(1)
        assert (await line.receive(*line.handshake.shape)).view(np.float32).tolist() == [[2] * 3] * 5
    assert not any(thread.name == "MainThread" for thread in cuda.waiters)


OMNI_PAYLOAD = """
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniSerializer
import torch
from omnistage.engines.vllm_omni.stage.connector import StagedEncoder
from tests.gpu.simulated import simulated

states = torch.zeros(3, 4, dtype=torch.bfloat16)
payload = {"states": states.T, "meta": {"finished": torch.tensor(True)}, "none": torch.empty(0, 2)}
with simulated() as cuda:
    with cuda.computing(cuda.Stream()):
        states.copy_(torch.arange(12).view(3, 4))
    staged = StagedEncoder().encode(payload)
    assert cuda.pinned_bytes and not cuda.strays
assert states.flatten().tolist() == list(range(12))
assert staged == StagedEncoder().encode(payload) == OmniSerializer.serialize(payload)
"""


def test_an_omni_payload_waits_for_the_model_s_stream_and_has_vllm_omni_s_own_bytes():
    """In a process of its own, since vLLM-Omni patches vLLM."""
    subprocess.run([sys.executable, "-c", OMNI_PAYLOAD], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})


def connect(role, args):
    from vllm.engine.arg_utils import AsyncEngineArgs

    from omnistage.engines.vllm.disaggregation.transfer_config import add_connectors

    with mock.patch.dict(os.environ), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False):
        arguments = AsyncEngineArgs.from_cli_args(parse(args))
    add_connectors(arguments, role, "")
    return arguments.kv_transfer_config


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("decode-context-parallel-size", 2),
        ("prefill-context-parallel-size", 2),
        ("attention-config.hisparse_config", {}),
        ("kv-offloading-size", 4),
    ],
)
def test_a_flag_that_lays_the_cache_out_otherwise_is_refused(flag, value):
    for role in ("prefill", "decode"):
        with pytest.raises(SetupError, match=flag):
            connect(role, {flag: value})


def test_one_of_vllm_s_own_connectors_may_have_context_parallelism():
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    transfer = connect("decode", {"decode-context-parallel-size": 2, "kv-transfer-config": nixl})
    assert transfer.kv_connector == "NixlConnector"


@pytest.mark.parametrize(
    ("method", "level", "sleeps"),
    [
        ("eagle", 2, False),
        ("mtp", 2, False),
        ("draft_model", 2, False),
        ("eagle", 1, True),
        ("ngram", 2, True),
    ],
)
async def test_sleep_never_drops_a_draft_model(method, level, sleeps):
    from omnistage.engines.vllm.admin.weights import Weights

    client = mock.AsyncMock()
    client.vllm_config.speculative_config = SimpleNamespace(method=method)
    weights = Weights(client, SimpleNamespace(model="a/b"), mock.AsyncMock())
    if sleeps:
        await weights.sleep(level)
    else:
        with pytest.raises(RequestError, match="draft model"):
            await weights.sleep(level)
    assert (client.sleep.called, weights.sleep_level) == (sleeps, level if sleeps else 0)


async def test_blocks_count_as_cached_when_vllm_answers_before_their_send_has_returned(ipc):
    from omnistage.engines.vllm.disaggregation.handover import Handover

    async def blocks():
        yield Tensors({"0": np.zeros((2, 8), np.uint8)})

    async def send_and_linger(line, array):
        sent.set()
        await asyncio.Future()

    prompt, sent = mock.Mock(settings={}), asyncio.Event()
    header = Prefilled({}, "", prompt.digest(), 1, tokens=20, layouts=[""])
    prompt.inputs = SimpleNamespace(
        blocks=blocks, encoded=None, prefilled=header, prefiller="", skip=mock.Mock()
    )
    async with Handover(mock.Mock(ipc=ipc, ranks=1, block_tokens=16), prompt) as handover:
        transfer_id = handover.begin()["kv_transfer_params"]["transfer_id"]
        with mock.patch.object(Line, "send", send_and_linger), call(ipc.path, Handshake(transfer_id)):
            await sent.wait()
            assert handover.settle(20) == 20
