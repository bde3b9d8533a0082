"""How a Deployment scales. It is written on the Deployment, so that it holds while a new spec is refused."""

from pydantic import ConfigDict, Field, ValidationError

from omnistage.spec.base import GROUP, Model
from omnistage_operator.client.kinds import Object

BOUNDS_ANNOTATION = f"{GROUP}/autoscaling"
METRIC = "omnistage_stage_queue_depth"
UTILISATION = 0.7
"""The part of what a replica can take that a target depth is."""


class Share(Model):
    """A stage's part of `gpuBudget`."""

    model_config = ConfigDict(extra="ignore")

    total: int
    """The GPUs that all autoscaled stages share."""
    gpus: int = Field(ge=1)
    """For each replica."""
    replicas: int
    ceiling: int
    """As many of those as have free GPUs."""
    hold: int
    """For how many seconds a replica must have been better placed elsewhere, before it is stopped."""


class Bounds(Model):
    model_config = ConfigDict(extra="ignore")

    least: int
    most: int
    idle: int
    """Seconds."""
    targets: dict[str, float]
    """The queue depth for each replica, of each stage in the pod."""
    conductors: list[str] = Field(default_factory=list)
    """Through which gateways need those stages, and know nothing of the stages themselves."""
    callers: list[str] = Field(default_factory=list)
    """Which have queues for those stages too."""
    share: Share | None = None

    @property
    def ceiling(self) -> int:
        return self.share.ceiling if self.share else self.most


def bounds_of(deployment: Object | None) -> Bounds | None:
    text = deployment and deployment["metadata"].get("annotations", {}).get(BOUNDS_ANNOTATION)
    try:
        return Bounds.model_validate_json(text) if text else None
    except ValidationError:  # edited by hand, and about to be put back
        return None
