"""Pipelines, and what a cluster would hold of them."""

from copy import deepcopy

from omnistage.spec.parse import parse_pipeline
from omnistage_operator.images import Images
from omnistage_operator.installation import Installation
from omnistage_operator.observed import Observed, stage_of
from omnistage_operator.render import render


def document(*names, name="p", spec=None, **last):
    """A chain of `python` stages. `last` sets fields of the last."""
    stages = [
        {"name": stage, "inputs": [source], "python": {"class": "m:C"}}
        for stage, source in zip(names, ["request", *names], strict=False)
    ]
    stages[-1] |= {"output": "text", **last}
    return {
        "apiVersion": "omnistage.io/v1alpha1",
        "kind": "OmniPipeline",
        "metadata": {"name": name, "namespace": "ns", "uid": "uid", "generation": 1},
        "spec": {"stages": stages, **(spec or {})},
    }


def rendered(document, observed=None, images=None, installation=None):
    return render(
        parse_pipeline(document), observed or Observed(), images or Images(), installation or Installation()
    )


def find(objects, kind, stage):
    (found,) = (obj for obj in objects if obj["kind"] == kind and stage_of(obj) == stage)
    return found


def pod_of(objects, stage, ready=True, **status):
    pod = deepcopy(find(objects, "Deployment", stage)["spec"]["template"])
    pod["metadata"]["name"] = f"{stage}-pod"
    return pod | {"status": {"conditions": [{"type": "Ready", "status": str(ready)}], **status}}


def running(objects):
    """These objects, with a ready pod for each Deployment."""
    stages = [stage_of(obj) for obj in objects if obj["kind"] == "Deployment"]
    return Observed(objects, pods=[pod_of(objects, stage) for stage in stages])
