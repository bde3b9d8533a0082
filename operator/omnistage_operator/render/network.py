"""NetworkPolicies that let each stage be dialled by those who can read it, and by nobody else."""

from omnistage.spec.base import GATEWAY, PIPELINE_LABEL, REQUEST, STAGE_LABEL, Kind
from omnistage.spec.configs import HTTP_PORT, STREAM_PORT
from omnistage.spec.graph import Graph, build_graph
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.kinds import NETWORK_POLICY, Object
from omnistage_operator.names import pipeline_label, stage_labels
from omnistage_operator.render.objects import owned


def network_policies(pipeline: OmniPipeline, operator_namespace: str) -> list[Object]:
    """None for the gateway, which is the pipeline's front door."""
    if not pipeline.spec.network_policy.enabled:
        return []
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "omnistage-operator"}},
    }
    policies = []
    for stage, readers in readers_of(build_graph(pipeline)).items():
        peers = {
            "matchLabels": {PIPELINE_LABEL: pipeline_label(pipeline.name)},
            "matchExpressions": [{"key": STAGE_LABEL, "operator": "In", "values": sorted(readers)}],
        }
        spec = {
            "podSelector": {"matchLabels": stage_labels(pipeline.name, stage)},
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": peers}], "ports": [{"port": STREAM_PORT}]},
                {"from": [operator], "ports": [{"port": HTTP_PORT}]},
                *pipeline.spec.network_policy.extra_ingress,
            ],
        }
        policies.append(owned(NETWORK_POLICY, pipeline, stage, spec=spec))
    return policies


def readers_of(graph: Graph) -> dict[str, set[str]]:
    """A stage reads its inputs, and earlier stages whose chunks have passed its inputs by.

    A vLLM-Omni model's stages and its conductor count as one: they dial each other.
    """
    readers = {node.name: {GATEWAY} for node in graph.nodes}
    leaving: dict[str, set[tuple[str, Kind]]] = {REQUEST: set()}
    for node in graph.nodes:
        arriving = {chunk for via in node.inputs for chunk in leaving[graph.node_of(via)]}
        for origin, kind in arriving:
            if kind in node.accepts:
                readers[origin] |= {node.name, *node.members}
        if node.members:
            readers[node.name] |= {node.name, *node.members}
        passing = {(origin, kind) for origin, kind in arriving if node.is_helper or kind not in node.accepts}
        leaving[node.name] = passing | {(node.name, kind) for kind in node.produces}
    return {name: readers[node.name] for node in graph.nodes for name in (node.name, *node.members)}
