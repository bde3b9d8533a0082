"""Keeps vLLM-Omni out of sight in .venv until a process asks for it. A .pth file imports this.

vLLM loads vLLM-Omni as a plugin wherever it finds it, and transformers changes its ways when it finds
torchvision. So both lie in .venv/omni, and `vllm` stages run as they do in their own image.

PyPI's torchvision and torchaudio are built for CUDA. vLLM-Omni needs only their Python parts, and this lets
those load beside the CPU build of torch.
"""

import os
import sys

FOLDER = os.path.join(sys.prefix, "omni")
INHERITED = "OMNISTAGE_DEV_OMNI_VISIBLE"


def reveal() -> None:
    os.environ[INHERITED] = "1"
    if FOLDER not in sys.path:
        sys.path.append(FOLDER)


class Watcher:
    """Finds nothing itself: it prepares for the import that is about to happen."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "vllm_omni":
            reveal()
        elif name == "torchaudio" and FOLDER in sys.path:
            native = sys.modules["torchaudio._extension"] = type(sys)("torchaudio._extension")
            vars(native).update(_IS_TORCHAUDIO_EXT_AVAILABLE=False, fail_if_no_align=lambda call: call)
        elif name == "torchvision._meta_registrations":
            torch = sys.modules["torch"]
            for operator in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, operator):
                    signature = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
                    torch.library.define(f"torchvision::{operator}", signature)


sys.meta_path.insert(0, Watcher())
if INHERITED in os.environ:
    reveal()
