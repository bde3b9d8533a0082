"""What a worker lends to an engine that is more than a function of its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from omnistage.spec.descriptor import Parallelism
from omnistage.spec.stage import Stage


class GroupPorts(NamedTuple):
    """Kept free on the leader, for its engine to listen on."""

    rendezvous: int
    data_parallel: int
    connectors: int


@dataclass(frozen=True)
class Node:
    """This pod, in a replica that has several."""

    rank: int
    """The leader's is 0. A follower's engine gets no request: it is only set up, checked and closed."""
    count: int
    address: str
    leader: str
    ports: GroupPorts
    token: str = field(repr=False)
    """A secret of this replica's nodes."""


@dataclass(frozen=True)
class EngineContext:
    code: Path | None = None
    """The folder that a `python` stage's class is imported from."""
    members: Sequence[Stage] = ()
    """For a conductor: its model's stages, each after the one that it reads."""
    parallelism: Mapping[str, Parallelism] = field(default_factory=dict)
    """For a stage of a vLLM-Omni model: how it and its peers are spread over GPUs."""
    node: Node | None = None
