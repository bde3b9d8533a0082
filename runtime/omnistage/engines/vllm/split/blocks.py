"""A rank's KV cache, a block at a time, as bytes that mean something only to a rank with the same layout."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch

PIECE_BYTES = 16 << 20


class Blocks:
    def __init__(self, caches: Mapping[str, torch.Tensor], count: int) -> None:
        # Layers can share a tensor, and a kernel can see one block as several.
        distinct = {cache.data_ptr(): cache for _, cache in sorted(caches.items())}
        self._layers = [cache.unflatten(0, (count, -1)) for cache in distinct.values()]
        self._sizes = [layer[0].numel() * layer.element_size() for layer in self._layers]
        self._device = self._layers[0].device
        self.block_bytes = sum(self._sizes)
        shapes = sorted({f"{layer.dtype}{list(layer.shape[1:])}" for layer in self._layers})
        self.layout = f"{len(self._layers)} layers of {', '.join(shapes)}"

    def pieces(self, ids: Sequence[int]) -> Iterator[tuple[Sequence[int], torch.Tensor]]:
        """Runs of the blocks, each with room for a row of bytes a block."""
        step = max(1, PIECE_BYTES // self.block_bytes)
        rows = torch.empty(min(step, len(ids)), self.block_bytes, dtype=torch.uint8, device="cpu")
        for start in range(0, len(ids), step):
            run = ids[start : start + step]
            yield run, rows[: len(run)]

    def read(self, ids: Sequence[int], rows: torch.Tensor) -> None:
        with self._beside_the_model():
            index = torch.tensor(ids, device=self._device)
            for layer, part in self._parts(rows):
                part.copy_(layer.index_select(0, index))

    def write(self, ids: Sequence[int], rows: torch.Tensor) -> None:
        with self._beside_the_model():
            index = torch.tensor(ids, device=self._device)
            for layer, part in self._parts(rows.to(self._device)):
                layer.index_copy_(0, index, part)

    def _parts(self, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for layer, part in zip(self._layers, rows.split(self._sizes, dim=1), strict=True):
            yield layer, part.view(layer.dtype).unflatten(1, layer.shape[1:])

    @contextmanager
    def _beside_the_model(self) -> Iterator[None]:
        stream = None if self._device.type == "cpu" else torch.Stream(self._device)
        with torch.inference_mode(), stream or nullcontext():
            yield
        if stream:
            stream.synchronize()
