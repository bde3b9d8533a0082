"""What a stage with `nodes` has beyond any other. Its Deployment holds the leaders.

One template serves leaders and followers. A pod learns which it is from its own labels, which the operator
sets before the pod may be scheduled.
"""

from math import ceil

from omnistage.spec.configs import GROUP_VARIABLE, LEADER_FILE_VARIABLE, NODE_RANK_VARIABLE
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.client.kinds import DISRUPTION_BUDGET, Kind, Object
from omnistage_operator.names import (
    GROUP_GATE,
    GROUP_LABEL,
    LEADER_ANNOTATION,
    NODE_RANK_LABEL,
    NODES_ANNOTATION,
    follower_labels,
    object_name,
)
from omnistage_operator.render.objects import owned
from omnistage_operator.render.pods import from_field

_FOLDER = "/etc/omnistage-group"


def add_group(container: Object, pod: Object) -> None:
    """Variables and no options, so that an image from before `nodes` gets to say that it is too old."""
    container["env"] += [
        {"name": LEADER_FILE_VARIABLE, "value": f"{_FOLDER}/leader"},
        from_field(GROUP_VARIABLE, f"metadata.labels['{GROUP_LABEL}']"),
        from_field(NODE_RANK_VARIABLE, f"metadata.labels['{NODE_RANK_LABEL}']"),
    ]
    # A file, since followers are made at once, and their leader gets its address only on its node.
    leader = {"path": "leader", "fieldRef": {"fieldPath": f"metadata.annotations['{LEADER_ANNOTATION}']"}}
    container["volumeMounts"].append({"name": "group", "mountPath": _FOLDER, "readOnly": True})
    pod["volumes"].append({"name": "group", "downwardAPI": {"items": [leader]}})
    pod["schedulingGates"] = [{"name": GROUP_GATE}]


def leader_metadata(nodes: int) -> Object:
    return {"labels": {NODE_RANK_LABEL: "0"}, "annotations": {NODES_ANNOTATION: str(nodes)}}


def for_followers(kind: Kind, pipeline: OmniPipeline, stage: str, spec: Object) -> Object:
    """No stage's name has a dot, so this is no other stage's object."""
    obj = owned(kind, pipeline, stage, spec=spec)
    obj["metadata"]["name"] = object_name(pipeline.name, f"{stage}.followers")
    return obj


def followers_budget(
    pipeline: OmniPipeline, stage: str, nodes: int, replicas: int, leaders: Object
) -> Object:
    """A follower takes its replica with it, so as many may go as of the leaders, whose budget is given.

    Kubernetes cannot count the pods that a pod should own, and takes only `minAvailable` for them.
    """

    def count(amount: int | str) -> int:
        return amount if isinstance(amount, int) else ceil(int(amount[:-1]) * replicas / 100)

    limits = leaders["spec"]
    most = limits.get("maxUnavailable")
    away = replicas - count(limits["minAvailable"]) if most is None else count(most)
    spec = {
        "selector": {"matchLabels": follower_labels(pipeline.name, stage)},
        "minAvailable": replicas * (nodes - 1) - away if away < replicas else 0,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return for_followers(DISRUPTION_BUDGET, pipeline, stage, spec)
