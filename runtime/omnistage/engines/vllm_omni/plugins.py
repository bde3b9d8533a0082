"""What vLLM-Omni finds through our entry points. Outside a worker, and on a GPU, they change nothing."""

import os
import sys
from importlib import import_module
from types import ModuleType

IPC_VARIABLE = "OMNISTAGE_OMNI_HATCH"
"""Set by a worker for its engine's processes: where they reach it."""
DEFAULT_CONNECTOR = "SharedMemoryConnector"


def register() -> None:
    """Ours takes the place of the default connector, which vLLM-Omni also uses where a file names none."""
    if address := os.environ.get(IPC_VARIABLE):
        from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory

        from omnistage.engines.vllm_omni.stage.connector import StreamConnector

        OmniConnectorFactory._registry[DEFAULT_CONNECTOR] = lambda extra: StreamConnector(extra, address)
        make_personaplex_importable()


def make_personaplex_importable() -> None:
    """The `__init__` of its session code imports names that vLLM-Omni has removed. The modules are sound."""
    package = ModuleType("vllm_omni.model_executor.models.personaplex.duplex")
    package.__path__ = [os.path.join(*import_module("vllm_omni").__path__, *package.__name__.split(".")[1:])]
    sys.modules.setdefault(package.__name__, package)


def cpu_platform() -> str | None:
    from vllm.platforms import current_platform

    return "omnistage.engines.vllm_omni.cpu.platform.CpuOmniPlatform" if current_platform.is_cpu() else None
