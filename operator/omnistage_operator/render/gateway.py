"""The gateway's configuration, identity, Service and Deployment."""

import json

from omnistage.spec.base import GATEWAY
from omnistage.spec.configs import GatewayConfig
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.images import Images
from omnistage_operator.kinds import (
    CONFIG_MAP,
    DEPLOYMENT,
    ROLE,
    ROLE_BINDING,
    SERVICE,
    SERVICE_ACCOUNT,
    Object,
)
from omnistage_operator.names import STAGES_ANNOTATION, object_name, pipeline_selector, stage_labels
from omnistage_operator.observed import Observed, revision_of, stage_of
from omnistage_operator.render.objects import config_map, deployment, owned
from omnistage_operator.render.pods import CONFIG_FOLDER, CONFIG_VOLUME, pod_template

_FILE = "gateway.json"
_LEAVING_SECONDS = 3
"""A terminating pod gets new connections until every node has heard that it is leaving."""


def gateway_objects(
    pipeline: OmniPipeline, stages: list[Object], observed: Observed, images: Images
) -> list[Object]:
    gateway = pipeline.spec.gateway
    settings = _settings(pipeline, stages, observed)
    config = config_map(pipeline, GATEWAY, {"data": {_FILE: settings}})
    arguments = ["--config", f"{CONFIG_FOLDER}/{_FILE}", "--selector", pipeline_selector(pipeline.name)]
    container = {
        "name": "gateway",
        "image": images.gateway,
        "command": ["omnistage", "gateway", *arguments],
        "lifecycle": {"preStop": {"sleep": {"seconds": _LEAVING_SECONDS}}},
    }
    pod = {"serviceAccountName": object_name(pipeline.name, GATEWAY)}
    needed = ",".join(node["name"] for node in json.loads(settings)["graph"]["nodes"])
    template = merge(
        pod_template(gateway, config, images, container, pod),
        {"metadata": {"annotations": {STAGES_ANNOTATION: needed}}},
    )
    return [
        config,
        *_identity(pipeline),
        _service(pipeline),
        deployment(pipeline, GATEWAY, gateway.replicas, template),
    ]


def _settings(pipeline: OmniPipeline, stages: list[Object], observed: Observed) -> str:
    """A gateway that serves keeps its graph until every stage of the new one has a ready, up-to-date pod."""
    wanted, running = GatewayConfig.of(pipeline).to_json(), _running_settings(observed)
    if (
        not running
        or not observed.is_serving()
        or json.loads(running)["graph"] == json.loads(wanted)["graph"]
    ):
        return wanted
    deployments = (obj for obj in stages if obj["kind"] == DEPLOYMENT.name and obj["spec"]["replicas"])
    return (
        wanted
        if all(observed.ready_pods(stage_of(obj), revision_of(obj)) for obj in deployments)
        else running
    )


def _running_settings(observed: Observed) -> str | None:
    if live := observed.deployment(GATEWAY):
        for volume in live["spec"]["template"]["spec"].get("volumes", []):
            config = observed.named(CONFIG_MAP, volume.get("configMap", {}).get("name", ""))
            if volume["name"] == CONFIG_VOLUME and config:
                settings: str | None = config.get("data", {}).get(_FILE)
                return settings
    return None


def _identity(pipeline: OmniPipeline) -> list[Object]:
    """All that a gateway may do is find the workers of its namespace."""
    name = object_name(pipeline.name, GATEWAY)
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]}
    return [
        owned(SERVICE_ACCOUNT, pipeline, GATEWAY),
        owned(ROLE, pipeline, GATEWAY, rules=[rule]),
        owned(
            ROLE_BINDING,
            pipeline,
            GATEWAY,
            roleRef={"apiGroup": ROLE.group, "kind": ROLE.name, "name": name},
            subjects=[{"kind": SERVICE_ACCOUNT.name, "name": name}],  # of the binding's own namespace
        ),
    ]


def _service(pipeline: OmniPipeline) -> Object:
    service = pipeline.spec.gateway.service
    spec = {
        "type": service.type,
        "selector": stage_labels(pipeline.name, GATEWAY),
        "ports": [{"name": "http", "port": service.port, "targetPort": "http", "appProtocol": "http"}],
    }
    obj = owned(SERVICE, pipeline, GATEWAY, spec=spec)
    if service.annotations:
        obj["metadata"]["annotations"] = service.annotations
    return obj
