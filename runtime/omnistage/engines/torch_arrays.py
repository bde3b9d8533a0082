"""Torch tensors on the transport. They arrive on the CPU, and as NumPy arrays where there is no torch."""

import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnistage.transport.arrays import Layout


class TorchArrays:
    def split(self, value: Any) -> tuple[Layout, NDArray[np.uint8]] | None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return None
        if value.layout != torch.strided or value.is_quantized:
            raise TypeError("a sparse or quantized tensor cannot be sent: send its parts")
        layout = Layout(str(value.dtype).removeprefix("torch."), tuple(value.shape), foreign=True)
        dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return layout, dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()

    def join(self, layout: Layout, data: NDArray[np.uint8]) -> Any | None:
        if not _installed():
            return None
        import torch

        dtype = getattr(torch, layout.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"this torch has no dtype {layout.dtype!r:.60}")
        flat = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
        return flat.reshape(layout.shape)


@cache
def _installed() -> bool:
    return find_spec("torch") is not None
