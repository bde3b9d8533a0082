"""What the operator reports of a pipeline."""

from typing import Literal

from pydantic import Field

from omnistage.spec.base import Model

ConditionType = Literal["Ready", "Progressing", "Degraded"]


class Condition(Model):
    """One aspect of the pipeline's state."""

    type: ConditionType
    """`Ready`: able to serve. `Progressing`: moving to the spec. `Degraded`: needs your attention."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """One of a fixed set of words, for programs."""
    message: str
    """What is going on and what to do, for people."""
    observed_generation: int
    """The `metadata.generation` that this was judged from."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When `status` last changed."""


class Row(Model):
    """The pods of one stage, or of the gateway."""

    name: str
    """The stage's name."""
    deployment: str
    """The Deployment that runs it."""
    revision: str
    """The `omnistage.io/revision` label of its up-to-date pods."""
    replicas: int
    """Pods wanted."""
    ready_replicas: int
    """Pods that are ready, of any revision."""
    updated_replicas: int
    """Pods of the newest revision, ready or not."""
    sleeping_replicas: int | None = None
    """Ready pods that sleep, by a control call or because they are idle."""
    min_replicas: int | None = None
    """The fewest pods, if they are autoscaled."""
    max_replicas: int | None = None
    """The most pods, if they are autoscaled."""
    ceiling: int | None = None
    """The most pods that `gpuBudget` allows it just now."""
    reason: str | None = None
    """Why its pods cannot run, roll or scale, if so."""
    message: str | None = None
    """The cause, and what to do."""


class Runtime(Model):
    """The version of our images that a pipeline runs."""

    version: str
    """Their tag."""
    generation: int
    """The `metadata.generation` that it was chosen for."""
    digests: dict[str, str] = Field(default_factory=dict)
    """The digests that the chart gave for that tag, by image."""


class Bottleneck(Model):
    """The stage that limits the pipeline's throughput."""

    stage: str
    """Its name."""
    message: str
    """Why it has no more replicas."""


class PipelineStatus(Model):
    """What the operator last saw."""

    observed_generation: int | None = None
    """The `metadata.generation` that the operator last looked at."""
    conditions: list[Condition] = Field(default_factory=list)
    """`Ready`, `Progressing` and `Degraded`."""
    stages: list[Row] = Field(default_factory=list)
    """A row for each stage that runs, also one that is on its way out."""
    gateway: Row | None = None
    """The gateway's pods."""
    bottleneck: Bottleneck | None = None
    """With `gpuBudget`, and while a stage has more requests than its replicas are meant to take."""
    ready_stages: str | None = None
    """Stages with a ready pod, out of all, such as `2/3`."""
    runtime: Runtime | None = None
    """What an upgrade of the operator leaves as it is."""
    url: str | None = None
    """The base URL for OpenAI clients inside the cluster."""
