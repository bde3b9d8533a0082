"""Names, labels and annotations that are valid whatever the pipeline and its stages are called."""

import json
import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from omnistage.spec.base import GATEWAY, GROUP, PIPELINE_LABEL, STAGE_LABEL

PIPELINE_ANNOTATION = f"{GROUP}/pipeline"
"""The pipeline's whole name, which a label may be too short for."""
STAGES_ANNOTATION = f"{GROUP}/stages"
"""On a gateway's pod: the stages that its graph needs."""
GUESTS_ANNOTATION = f"{GROUP}/colocated"
"""On a stage's pod: the other stages that run in it."""
LAYOUT_LABEL = f"{GROUP}/layout"
"""On a gateway's pod, and on the Services through which it finds stages."""
QUOTA_ANNOTATION = f"{GROUP}/quota"
"""On a Deployment whose pods a quota refuses: a digest of the namespace's quotas and their use."""
LEADER_LABEL = f"{GROUP}/leader"
"""On the operator's pod that holds the Lease."""
NODES_ANNOTATION = f"{GROUP}/nodes"
"""On the leader of a replica that has several pods: how many."""
GROUP_LABEL = f"{GROUP}/group"
"""On all pods of such a replica: its leader's uid."""
NODE_RANK_LABEL = f"{GROUP}/node-rank"
FOLLOWER_LABEL = f"{GROUP}/follower"
"""On a follower, in place of the stage's label."""
LEADER_ANNOTATION = f"{GROUP}/leader-address"
GROUP_GATE = f"{GROUP}/group"
"""Keeps a leader from the scheduler until it is its group's turn."""
STREAM_SECRET_KEY = "stream-secret"
CONTROL_TOKEN_KEY = "control-token"

_NOT_INHERITED = re.compile(
    rf"([^/]+\.)?({GROUP}|argoproj\.io|fluxcd\.io|helm\.sh|k14s\.io|k8s\.io)/.*"
    r"|app\.kubernetes\.io/(instance|managed-by|version)|(?!app\.)([^/]+\.)?kubernetes\.io/.*"
    r"|chart|heritage|pod-template-hash"
)
"""By these a GitOps tool would prune our objects as its own, or each release would restart the models."""
_MAX_LENGTH = 63
_SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def object_name(pipeline: str, stage: str) -> str:
    """Follows the rules for a Service, which are the strictest, so that one name fits every kind."""
    name = f"{pipeline}-{stage}"
    if len(name) <= _MAX_LENGTH and _SERVICE_NAME.fullmatch(name):
        return name
    start = pipeline if pipeline[0].isalpha() else f"p{pipeline}"
    return _with_hash(f"{start[: max(24, 51 - len(stage))]}-{stage}", [pipeline, stage])


def secret_name(pipeline: str) -> str:
    return object_name(pipeline, "secrets")


def gateway_pods_name(pipeline: str) -> str:
    """No stage's name has a dot, so this is no stage's Service."""
    return object_name(pipeline, f"{GATEWAY}.pods")


def pipeline_label(pipeline: str) -> str:
    return pipeline if len(pipeline) <= _MAX_LENGTH else _with_hash(pipeline, pipeline)


def pipeline_selector(pipeline: str) -> str:
    return f"{PIPELINE_LABEL}={pipeline_label(pipeline)}"


def layout_selector(pipeline: str, layout: str) -> str:
    return f"{pipeline_selector(pipeline)},{LAYOUT_LABEL}={layout}"


def stage_labels(pipeline: str, stage: str) -> dict[str, str]:
    """What selects a stage's pods. The gateway's have the reserved name `gateway`."""
    return {PIPELINE_LABEL: pipeline_label(pipeline), STAGE_LABEL: stage}


def follower_labels(pipeline: str, stage: str) -> dict[str, str]:
    return {PIPELINE_LABEL: pipeline_label(pipeline), FOLLOWER_LABEL: stage}


def inherited_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Those of a pipeline's own that its objects get."""
    return {key: value for key, value in labels.items() if not _NOT_INHERITED.fullmatch(key)}


def _with_hash(readable: str, identity: Any) -> str:
    suffix = f"-{digest(identity)}"
    return readable.replace(".", "-")[: _MAX_LENGTH - len(suffix)].rstrip("-") + suffix
