"""vLLM's KV connector interface, on the worker's local socket. The scheduler and each rank have one.

Each transfer has a thread, so no step of the engine waits for one. vLLM keeps a request's blocks until
every rank has reported it, so a transfer always ends in a report, however it went.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from omnistage.engines.vllm.disaggregation.blocks import Blocks, pieces
from omnistage.engines.vllm.disaggregation.handshake import BLOCK_RANGE, IPC, Handshake, call, receive_into
from omnistage.transport.devices import Event

logger = init_logger(f"vllm.{__name__}")


@dataclass
class Transfer:
    request: str
    transfer_id: str
    first: int
    blocks: list[int]
    done: int = 0


@dataclass
class Transfers(KVConnectorMetadata):  # type: ignore[misc]
    due: list[Transfer] = field(default_factory=list)


class StreamConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """A request's `kv_transfer_params` are its `transfer_id`, and how many of its first `tokens` to move."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._path = self._kv_transfer_config.kv_connector_extra_config[IPC]
        self._sends = self._kv_transfer_config.kv_role == "kv_producer"
        self._block_tokens = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._due: list[Transfer] = []
        self._ended: SimpleQueue[Transfer] = SimpleQueue()
        self._unfilled: set[int] = set()

    # In the scheduler.

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        if self._sends or not (params := request.kv_transfer_params):
            return 0, False
        lacking = max(0, params["tokens"] - num_computed_tokens)
        return lacking, lacking > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._sends or not (params := request.kv_transfer_params):
            return
        request.kv_transfer_params = None  # After a failure or a preemption it computes the rest.
        if num_external_tokens:
            first = (params["tokens"] - num_external_tokens) // self._block_tokens
            self._plan(request.request_id, params, blocks.get_block_ids()[0], first)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        computed = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        if not (self._sends and computed and request.kv_transfer_params):
            return False, None
        self._plan(request.request_id, request.kv_transfer_params, block_ids, 0)
        return True, None

    def build_connector_meta(self, scheduler_output: Any) -> Transfers:
        due, self._due = self._due, []
        return Transfers(due)

    def reset_cache(self) -> bool:
        return True

    def _plan(self, request: str, params: dict[str, Any], blocks: list[int], first: int) -> None:
        last = -(-params["tokens"] // self._block_tokens)
        self._due.append(Transfer(request, params["transfer_id"], first, blocks[first:last]))

    # In a rank.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._blocks = Blocks(kv_caches, self._kv_cache_config.num_blocks)
        layers = self._vllm_config.compilation_config.static_forward_context
        kernels = sorted({layers[name].get_attn_backend().get_name() for name in kv_caches})
        if next(iter(kv_caches.values())).is_cpu:  # where the order within a block follows the instructions
            kernels += [
                torch.backends.cpu.get_cpu_capability(),
                *["AMX"] * torch.cpu._is_amx_tile_supported(),
            ]
        self._layout = f"{self._blocks.layout} for {' '.join(kernels)}"

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for transfer in self._get_connector_metadata().due:
            move = self._send if self._sends else self._receive
            # The kernels that fill the blocks, or zero them, may still be queued.
            arguments = move, transfer, self._blocks.staging.mark()
            threading.Thread(target=self._run, args=arguments, name="kv", daemon=True).start()

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        ended = [self._ended.get() for _ in range(self._ended.qsize())]
        requests = {transfer.request for transfer in ended}
        if self._sends:
            return requests, set()
        self._unfilled.update(block for transfer in ended for block in transfer.blocks[transfer.done :])
        return set(), requests

    def get_block_ids_with_load_errors(self) -> set[int]:
        unfilled, self._unfilled = self._unfilled, set()
        return unfilled

    def _run(self, move: Callable[[Any, Transfer], None], transfer: Transfer, written: Event | None) -> None:
        shape = len(transfer.blocks), self._blocks.block_bytes
        rank = self._vllm_config.parallel_config.rank
        try:
            self._blocks.staging.wait(written)
            with call(
                self._path, Handshake(transfer.transfer_id, rank, self._layout, transfer.first, shape=shape)
            ) as line:
                move(line, transfer)
        except ConnectionError:
            pass  # The request has ended, or the prefill stage's stream has.
        except Exception:
            logger.exception("the KV cache of request %s could not be moved", transfer.request)
        finally:
            self._ended.put(transfer)

    def _send(self, line: Any, transfer: Transfer) -> None:
        """Until the worker hangs up."""
        asked, buffer = bytearray(BLOCK_RANGE.size), self._blocks.buffer_for(transfer.blocks)
        while receive_into(line, memoryview(asked)) == len(asked):
            for ids, rows in pieces(transfer.blocks[slice(*BLOCK_RANGE.unpack(asked))], buffer):
                self._blocks.read(ids, rows)
                line.sendall(rows)

    def _receive(self, line: Any, transfer: Transfer) -> None:
        for ids, rows in pieces(transfer.blocks, self._blocks.buffer_for(transfer.blocks)):
            whole = receive_into(line, rows.reshape(-1).data) // self._blocks.block_bytes
            if whole:
                self._blocks.write(ids[:whole], rows[:whole])
                transfer.done += whole
            if whole < len(ids):
                return
