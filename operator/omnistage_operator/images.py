"""Which image a pod runs."""

from dataclasses import dataclass

from omnistage.spec.stage import Stage
from omnistage.version import __version__


@dataclass(frozen=True)
class Images:
    registry: str = "omnistage"
    tag: str = __version__
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()

    @property
    def gateway(self) -> str:
        return self._ours("gateway")

    def worker(self, stage: Stage) -> str:
        variant = "-cpu" if (stage.vllm or stage.vllm_omni) and not stage.gpu else ""
        engine = "vllm-omni" if stage.vllm_omni else stage.engine
        return stage.image or self._ours(f"worker-{engine}{variant}")

    def _ours(self, name: str) -> str:
        return f"{self.registry.rstrip('/')}/{name}:{self.tag}"
