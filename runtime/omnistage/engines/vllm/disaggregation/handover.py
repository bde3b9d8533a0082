"""Taking over what an `encode` or a `prefill` stage has computed. Whatever is missing is computed here."""

import asyncio
import logging
from contextlib import ExitStack
from typing import Any, Self

import torch

from omnistage.engines.vllm.chat.prompts import Prompt
from omnistage.engines.vllm.disaggregation.headers import FIRST_BLOCK, Prefilled
from omnistage.engines.vllm.disaggregation.ipc import Calls, Line
from omnistage.engines.vllm.disaggregation.transfer_config import Mismatch, TransferConfig, require_same

logger = logging.getLogger(__name__)
_ALL = 1 << 31


class Handover:
    def __init__(self, transfer_config: TransferConfig | None, prompt: Prompt) -> None:
        self._transfer_config, self._prompt, self._inputs = transfer_config, prompt, prompt.inputs
        self._blocks = prompt.inputs.blocks()
        self._lines = ExitStack()
        self._calls: Calls | None = None
        self._task: asyncio.Task[None] | None = None
        self._mismatch: Mismatch | None = None
        self._most_cached: int | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        with self._lines:
            if self._task:
                self._task.cancel()
                await asyncio.wait([self._task])

    def begin(self) -> dict[str, Any] | None:
        """The request's `extra_args`."""
        if (transfer_config := self._transfer_config) is None:
            return None
        arguments: dict[str, Any] = {}
        if self._inputs.encoded and transfer_config.can_use(self._inputs.encoded):
            arguments["ec_transfer_params"] = {"pictures": self._pictures(transfer_config)}
        if header := self._inputs.prefilled:
            is_scored = "prompt_logprobs" in self._prompt.settings  # which takes every token's logits
            if not is_scored and transfer_config.can_use(header) and self._has_our_prompt(header):
                if header.params:
                    arguments["kv_transfer_params"] = header.params
                elif header.tokens:
                    self._calls = self._lines.enter_context(transfer_config.ipc.expect())
                    arguments["kv_transfer_params"] = {
                        "transfer_id": self._calls.transfer_id,
                        "tokens": header.tokens,
                    }
            self._task = asyncio.create_task(self._take_blocks(transfer_config, header))
        return arguments or None

    def settle(self, cached: int) -> int:
        """Call with each output's count of cached tokens, which includes blocks that never came."""
        if self._mismatch:
            raise self._mismatch
        if self._task and self._task.done():
            self._task.result()
        if self._calls:
            self._calls.expect_no_more()  # If no rank has called, the prefix cache had it all.
        return cached if self._most_cached is None else min(cached, self._most_cached)

    def _has_our_prompt(self, header: Prefilled) -> bool:
        if not (same := header.prompt == self._prompt.digest()):
            logger.warning(
                "stage %r computed another prompt, so this stage computes its own: give both the same "
                "`params`, `accepts` and chat template",
                self._inputs.prefiller,
            )
        return same

    def _pictures(self, transfer_config: TransferConfig) -> dict[str, Any]:
        return {
            name: (list(tensor.shape), tensor.view(torch.uint8).numpy().tobytes())
            for name, tensor in self._inputs.pictures.items()
            if torch.is_tensor(tensor) and tensor.dtype == transfer_config.dtype
        }

    async def _take_blocks(self, transfer_config: TransferConfig, header: Prefilled) -> None:
        with self._lines:
            if self._calls and (lines := await self._calls.first(transfer_config.ranks)):
                try:
                    await self._load(lines, header, transfer_config.block_tokens)
                except Mismatch as mismatch:
                    self._mismatch = mismatch
                except ConnectionError:
                    pass  # The rank has logged why, and computes what it lacks.
        self._inputs.skip(self._inputs.prefiller, _ALL)
        async for _ in self._blocks:  # Unread, they would hold up the prefill stage.
            pass

    async def _load(self, lines: list[Line], header: Prefilled, block_tokens: int) -> None:
        for line, layout in zip(lines, header.layouts, strict=True):
            require_same("the layout of the KV cache", layout, line.handshake.layout)
        first, seen = lines[0].handshake.first, 0
        self._most_cached = first * block_tokens
        if header.chunk_blocks and first >= header.chunk_blocks:
            self._inputs.skip(self._inputs.prefiller, 1 + first // header.chunk_blocks)
        async for chunk in self._blocks:
            start = int(chunk.tensors.get(FIRST_BLOCK, seen))
            if start > max(first, seen):  # they were skipped for another replica, which had them
                return
            skipped, rows = max(0, first - start), [chunk.tensors[str(line.handshake.rank)] for line in lines]
            seen = start + len(rows[0])
            # Now, since vLLM's first output can come before the lines' threads say that they are done.
            self._most_cached = max(first, seen) * block_tokens
            if skipped < len(rows[0]):
                await asyncio.gather(
                    *(line.send(own[skipped:]) for line, own in zip(lines, rows, strict=True))
                )
