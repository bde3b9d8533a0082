"""NetworkPolicies that let each stage be dialled by those who can read it, and by nobody else."""

from collections.abc import Iterable, Iterator, Sequence

from omnistage.spec.base import GATEWAY, PIPELINE_LABEL, STAGE_LABEL
from omnistage.spec.configs import HTTP_PORT, STREAM_PORT
from omnistage.spec.flow import flow
from omnistage.spec.graph import Graph
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.stage import Stage
from omnistage_operator.client.kinds import NETWORK_POLICY, Object
from omnistage_operator.names import (
    FOLLOWER_LABEL,
    follower_labels,
    object_name,
    pipeline_label,
    stage_labels,
)
from omnistage_operator.observed import Observed, nodes_of, stage_of
from omnistage_operator.render.groups import for_followers
from omnistage_operator.render.objects import owned


def network_policies(
    pipeline: OmniPipeline, operator_namespace: str, has_older_layout: bool, observed: Observed
) -> list[Object]:
    """None for the gateway, which is the pipeline's front door.

    A replica of several pods always has a policy that closes its ranks' ports. So its stage always has one
    too, which keeps the worker's own ports open.
    """
    settings = pipeline.spec.network_policy
    grouped = {stage.name for stage in pipeline.stages if stage.nodes > 1}
    grouped |= {stage_of(template) for template in observed.templates_in_use() if nodes_of(template) > 1}
    policies = []
    for host in pipeline.stages:
        if host.colocate_with or not (settings.enabled or host.name in grouped):
            continue
        mates = host.pod_mates(pipeline.stages)
        if settings.enabled:
            rules = _worker_rules(pipeline, mates, operator_namespace)
        else:
            rules = [
                {"ports": [_port(port + n) for n in range(len(mates)) for port in (STREAM_PORT, HTTP_PORT)]}
            ]
        peers = list(_peer_rules(pipeline, mates))
        rules += peers
        if has_older_layout and (
            live := observed.named(NETWORK_POLICY, object_name(pipeline.name, host.name))
        ):
            rules += [
                rule for rule in live["spec"].get("ingress", []) if _is_edge(rule) and rule not in rules
            ]
        spec = _spec(stage_labels(pipeline.name, host.name), rules + settings.extra_ingress)
        policies.append(owned(NETWORK_POLICY, pipeline, host.name, spec=spec))
        if host.name in grouped:
            probes: list[Object] = [] if settings.enabled else [{"ports": [_port(HTTP_PORT)]}]
            spec = _spec(follower_labels(pipeline.name, host.name), probes + peers + settings.extra_ingress)
            policies.append(for_followers(NETWORK_POLICY, pipeline, host.name, spec))
    return policies


def _spec(labels: Object, rules: list[Object]) -> Object:
    """With no `ingress` if there is no rule, as the API server stores it."""
    spec = {"podSelector": {"matchLabels": labels}, "policyTypes": ["Ingress"]}
    return spec | ({"ingress": rules} if rules else {})


def _worker_rules(pipeline: OmniPipeline, mates: Sequence[Stage], operator_namespace: str) -> list[Object]:
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "omnistage-operator"}},
    }
    readers = readers_of(pipeline.graph)
    hosts = {stage.name: stage.colocate_with or stage.name for stage in pipeline.stages}
    rules: list[Object] = []
    for place, stage in enumerate(mates):
        names = (hosts.get(reader, reader) for reader in readers[stage.name])
        rules.append({"from": [_pods(pipeline, STAGE_LABEL, names)], "ports": [_port(STREAM_PORT + place)]})
    return [*rules, {"from": [operator], "ports": [_port(HTTP_PORT + place) for place in range(len(mates))]}]


def _peer_rules(pipeline: OmniPipeline, mates: Sequence[Stage]) -> Iterator[Object]:
    """For engines that move tensors by themselves. Either end of an edge may dial, from any of its nodes."""
    for stage in mates:
        if not (ports := stage.source.peer_ports):
            continue
        beside = (each for each in pipeline.stages if each.name in stage.inputs or stage.name in each.inputs)
        peers = [each for each in beside if each.source.peer_ports]
        opened = [_port(ports[0]) | {"endPort": ports[-1]}]
        for label, names in (
            (STAGE_LABEL, [each.colocate_with or each.name for each in peers]),
            (FOLLOWER_LABEL, [each.name for each in peers if each.nodes > 1]),
        ):
            if names:
                yield {"from": [_pods(pipeline, label, names)], "ports": opened}


def _pods(pipeline: OmniPipeline, label: str, stages: Iterable[str]) -> Object:
    selector = {
        "matchLabels": {PIPELINE_LABEL: pipeline_label(pipeline.name)},
        "matchExpressions": [{"key": label, "operator": "In", "values": sorted(set(stages))}],
    }
    return {"podSelector": selector}


def _port(number: int) -> Object:
    return {"port": number, "protocol": "TCP"}


def _is_edge(rule: Object) -> bool:
    match rule:
        case {"from": [{"podSelector": {"matchLabels": labels, "matchExpressions": [{"key": key}]}}]}:
            return PIPELINE_LABEL in labels and key in (STAGE_LABEL, FOLLOWER_LABEL)
    return False


def readers_of(graph: Graph) -> dict[str, set[str]]:
    """A stage reads its inputs, and earlier stages whose chunks have passed its inputs by.

    An omni model's stages and its conductor count as one: they dial each other. A stage that is called
    can be read by its caller, and by any other call that this one makes.
    """
    readers = {node.name: {GATEWAY} for node in graph.nodes}
    feeds = flow(graph.nodes, (), at_most=True)
    for node in graph.nodes:
        for origin in feeds[node.name]:
            readers[origin] |= {node.name, *node.members}
        for callee in node.calls:
            readers[callee] |= {node.name, *node.calls}
        if node.members:
            readers[node.name] |= {node.name, *node.members}
    return {name: readers[node.name] for node in graph.nodes for name in (node.name, *node.members)}
