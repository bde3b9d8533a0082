"""Fields that shape a pod."""

from typing import Annotated, Any

from pydantic import Field

from omnistage.spec.base import Model
from omnistage.spec.fields.scaling import DisruptionBudget

QUANTITY_PATTERN = r"^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$"
Quantity = Annotated[str, Field(pattern=QUANTITY_PATTERN)] | Annotated[float, Field(ge=0)]


class Resources(Model):
    """A container's compute resources, as in a Pod."""

    requests: dict[str, Quantity] = Field(default_factory=dict)
    """What the scheduler sets aside."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """The most that the container may use."""


class EnvVar(Model):
    """An environment variable, as in a Pod."""

    name: str = Field(pattern=r"^[ -<>-~]+$", max_length=253)
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: dict[str, Any] | None = None
    """Where its value comes from, such as a `secretKeyRef`."""


class Gpu(Model):
    """The GPUs that each pod gets."""

    count: int = Field(default=1, ge=1, le=64)
    """GPUs for each pod."""
    resource: str = Field(default="nvidia.com/gpu", pattern=r"^[a-z0-9.-]+/[\w.-]+$", max_length=253)
    """The resource that the device plugin offers, such as `nvidia.com/mig-1g.10gb` or `amd.com/gpu`."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that the node must have, such as the GPU's product name."""


class PodFields(Model):
    resources: Resources | None = None
    """The container's CPU and memory."""
    pod_template: dict[str, Any] | None = None
    """Merged last into the pod template, lists by name. The container is `worker`, or `gateway`."""
    disruption_budget: DisruptionBudget | None = None
    """Default: one pod at a time, and all if its replacement cannot run."""
    drain_seconds: int = Field(default=600, ge=0, le=86_400)
    """How long a leaving pod may go on to finish its requests. Unset: `gateway.requestTimeoutSeconds`."""
