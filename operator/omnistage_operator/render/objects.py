"""The objects that stages and the gateway both have."""

from typing import Any

from omnistage.spec.base import API_VERSION, KIND, REVISION_LABEL
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.client.kinds import (
    CONFIG_MAP,
    DEPLOYMENT,
    ROLE,
    ROLE_BINDING,
    SERVICE_ACCOUNT,
    Kind,
    Object,
)
from omnistage_operator.names import PIPELINE_ANNOTATION, digest, inherited_labels, object_name, stage_labels


def owned(kind: Kind, pipeline: OmniPipeline, stage: str, **fields: Any) -> Object:
    metadata: Object = {
        "name": object_name(pipeline.name, stage),
        "labels": inherited_labels(pipeline.metadata.labels)
        | stage_labels(pipeline.name, stage)
        | {"app.kubernetes.io/managed-by": "omnistage"},
    }
    if pipeline.metadata.namespace:
        metadata["namespace"] = pipeline.metadata.namespace
    if uid := pipeline.metadata.uid:
        owner = {"apiVersion": API_VERSION, "kind": KIND, "name": pipeline.name, "uid": uid}
        metadata["ownerReferences"] = [owner | {"controller": True, "blockOwnerDeletion": True}]
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **fields}


def config_map(pipeline: OmniPipeline, stage: str, content: Object) -> Object:
    """Named by its content and never changed, so that an old pod that restarts finds what it started with."""
    obj = owned(CONFIG_MAP, pipeline, stage, immutable=True, **content)
    revision = digest(content)
    obj["metadata"]["name"] += f"-{revision}"
    obj["metadata"]["labels"][REVISION_LABEL] = revision
    return obj


def deployment(pipeline: OmniPipeline, stage: str, template: Object) -> Object:
    """Without its count and its strategy."""
    selector = stage_labels(pipeline.name, stage)
    if labels := inherited_labels(pipeline.metadata.labels):
        template = merge({"metadata": {"labels": labels}}, template)
    revision = {REVISION_LABEL: digest(template)}
    ours = {"labels": selector | revision, "annotations": {PIPELINE_ANNOTATION: pipeline.name}}
    spec = {
        "selector": {"matchLabels": selector},
        "progressDeadlineSeconds": 3600,
        "revisionHistoryLimit": 1,
        "template": merge(template, {"metadata": ours}),
    }
    obj = owned(DEPLOYMENT, pipeline, stage, spec=spec)
    obj["metadata"]["labels"] |= revision
    return obj


def identity(pipeline: OmniPipeline, stage: str) -> list[Object]:
    """All that a gateway, a conductor or a caller may do is find the workers of its namespace."""
    name = object_name(pipeline.name, stage)
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]}
    return [
        owned(SERVICE_ACCOUNT, pipeline, stage),
        owned(ROLE, pipeline, stage, rules=[rule]),
        owned(
            ROLE_BINDING,
            pipeline,
            stage,
            roleRef={"apiGroup": ROLE.group, "kind": ROLE.name, "name": name},
            subjects=[{"kind": SERVICE_ACCOUNT.name, "name": name}],  # of the binding's own namespace
        ),
    ]
