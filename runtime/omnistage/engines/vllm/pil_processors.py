"""Vision models without torchvision, whose wheels on PyPI do not load beside the CPU build of torch."""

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
