"""Vision models without torchvision, whose wheels on PyPI do not load beside the CPU build of torch."""

import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec


def allow_pil_processors() -> None:
    """transformers hides a Pillow image processor whose comments so much as mention the torchvision one."""
    if find_spec("torchvision"):
        return
    from transformers.utils.import_utils import BASE_FILE_REQUIREMENTS

    for applies, needs in list(BASE_FILE_REQUIREMENTS.items()):
        if "torchvision" in needs and applies("image_processing_pil_model", "TorchvisionBackend"):
            del BASE_FILE_REQUIREMENTS[applies]
            BASE_FILE_REQUIREMENTS[
                lambda name, text, old=applies: "_pil_" not in name and old(name, text)
            ] = needs
    # A rank has imported its model's package by now, to read the configuration that it was sent.
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    for model, backends in IMAGE_PROCESSOR_MAPPING_NAMES.items():
        if (package := sys.modules.get(f"transformers.models.{model}")) and (name := backends.get("pil")):
            with suppress(ImportError, AttributeError):  # It does need torchvision, or is another model's.
                module = import_module(f"{package.__name__}.image_processing_pil_{model}")
                setattr(package, name, getattr(module, name))
