"""A rank's KV cache, a block at a time, as bytes that mean something only to a rank with the same layout."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from omnistage.engines.staging import STAGED, staging_for
from omnistage.transport.devices import PIECE_BYTES


class Blocks:
    def __init__(self, caches: Mapping[str, torch.Tensor], count: int) -> None:
        # Layers can share a tensor, and a kernel can see one block as several.
        distinct = {cache.data_ptr(): cache for _, cache in sorted(caches.items())}
        self._layers = [cache.unflatten(0, (count, -1)) for cache in distinct.values()]
        self._sizes = [layer[0].numel() * layer.element_size() for layer in self._layers]
        self._device = self._layers[0].device
        self.staging = staging_for(self._device)
        self.block_bytes = sum(self._sizes)
        shapes = sorted({f"{layer.dtype}{list(layer.shape[1:])}" for layer in self._layers})
        self.layout = f"{len(self._layers)} layers of {', '.join(shapes)}"

    def buffer_for(self, ids: Sequence[int]) -> NDArray[np.uint8]:
        """A row of bytes for each block of a piece."""
        count = min(max(1, PIECE_BYTES // self.block_bytes), len(ids))
        return self.staging.host_buffer(count * self.block_bytes).reshape(-1, self.block_bytes)

    def read(self, ids: Sequence[int], rows: NDArray[np.uint8]) -> None:
        """The layers are gathered on the device, and leave it in one copy."""
        with self.staging.copying():
            index, host = torch.tensor(ids, device=self._device), torch.from_numpy(rows)
            gathered = torch.empty_like(host, device=self._device) if self._device.type in STAGED else host
            for layer, part in self._parts(gathered):
                part.copy_(layer.index_select(0, index))
            host.copy_(gathered)

    def write(self, ids: Sequence[int], rows: NDArray[np.uint8]) -> None:
        with self.staging.copying():
            index = torch.tensor(ids, device=self._device)
            for layer, part in self._parts(torch.from_numpy(rows).to(self._device)):
                layer.index_copy_(0, index, part)

    def _parts(self, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for layer, part in zip(self._layers, rows.split(self._sizes, dim=1), strict=True):
            yield layer, part.view(layer.dtype).unflatten(1, layer.shape[1:])


def pieces(
    ids: Sequence[int], buffer: NDArray[np.uint8]
) -> Iterator[tuple[Sequence[int], NDArray[np.uint8]]]:
    """Runs of the blocks, each with its rows of the buffer."""
    for start in range(0, len(ids), len(buffer)):
        run = ids[start : start + len(buffer)]
        yield run, buffer[: len(run)]
