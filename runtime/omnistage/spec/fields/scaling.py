"""Fields that say how many pods run, and how they are replaced."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from omnistage.spec.base import Model

Amount = Annotated[int, Field(ge=0, le=10_000)] | Annotated[str, Field(pattern=r"^(100|[1-9]?[0-9])%$")]


class ScalingPolicy(Model):
    """How far the count may move in one period."""

    type: Literal["Pods", "Percent"]
    """What `value` counts."""
    value: int = Field(ge=1, le=1_000_000)
    """The largest change."""
    period_seconds: int = Field(ge=1, le=1800)
    """The period."""


class ScalingRules(Model):
    """One direction of scaling, as in a HorizontalPodAutoscaler."""

    stabilization_window_seconds: int | None = Field(default=None, ge=0, le=3600)
    """How long the need for a change must last."""
    select_policy: Literal["Max", "Min", "Disabled"] | None = None
    """Which of the policies counts."""
    policies: list[ScalingPolicy] | None = Field(default=None, min_length=1, max_length=16)
    """Limits on the pace."""
    tolerance: (
        Annotated[str, Field(pattern=r"^([0-9]*\.)?[0-9]+m?$")] | Annotated[float, Field(ge=0)] | None
    ) = None
    """The share by which the depth may miss its target. It needs the cluster's HPAConfigurableTolerance."""


class Behavior(Model):
    """As in a HorizontalPodAutoscaler. A direction that you set replaces our default for it."""

    scale_up: ScalingRules | None = None
    """Default: at once, by at most 4 pods or 100% a minute."""
    scale_down: ScalingRules | None = None
    """Default: after 10 minutes, by at most 1 pod or 25% a minute."""


class Autoscaling(Model):
    """Follow the queue depth, in place of a fixed `replicas`."""

    min_replicas: int = Field(default=1, ge=0, le=10_000)
    """The fewest pods. With 0, an idle stage stops, and a request wakes it. A gateway needs at least 1."""
    max_replicas: int = Field(ge=1, le=10_000)
    """The most pods."""
    target_queue_depth: float | None = Field(default=None, ge=0.001, le=1_000_000)
    """Requests waiting or computing, for each pod. Default: 70% of `maxConcurrency`; 100 for a gateway."""
    idle_seconds: int = Field(default=600, ge=1, le=604_800)
    """How long no request must have needed the stage before it stops or sleeps."""
    idle_action: Literal["stop", "sleep"] = "stop"
    """`stop` needs `minReplicas: 0`. With `sleep` a pod stays, frees its GPU's memory and wakes quickly."""
    behavior: Behavior = Behavior()
    """How fast the count moves."""
    triggers: list[dict[str, Any]] = Field(default_factory=list, max_length=32)
    """More KEDA triggers. They need the chart's `autoscaling.provider` to be KEDA."""

    @property
    def sleeps(self) -> bool:
        return self.idle_action == "sleep"


class Rollout(Model):
    """How a stage's pods are replaced."""

    max_surge: Amount = "25%"
    """Extra pods during a rollout: a number, or a percentage of the replicas."""
    max_unavailable: Amount | None = None
    """Pods that may be missing when there is no room to surge. Default: one, but never the last."""
    wait_seconds: int = Field(default=60, ge=0, le=86_400)
    """How long a new pod waits for a node or a quota before an old one makes room for it."""


class DisruptionBudget(Model):
    """How many pods a node's drain may take at once. Set one of the two."""

    min_available: Amount | None = None
    """Pods that must stay: a number, or a percentage."""
    max_unavailable: Amount | None = None
    """Pods that may be away."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.min_available is None) == (self.max_unavailable is None):
            raise ValueError("set either `minAvailable` or `maxUnavailable`")
        return self


def pods_in(amount: int | str, replicas: int) -> int:
    """A percentage is rounded down, as Kubernetes does for `maxUnavailable`."""
    return amount if isinstance(amount, int) else int(amount[:-1]) * replicas // 100


def is_none(amount: int | str | None) -> bool:
    return amount in (0, "0%")
