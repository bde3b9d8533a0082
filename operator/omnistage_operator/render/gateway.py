"""The gateway's configuration, identity, Service and Deployment."""

import json

from omnistage.spec.base import GATEWAY
from omnistage.spec.configs import (
    API_KEYS_VARIABLE,
    CONTROL_TOKEN_VARIABLE,
    GRPC_PORT,
    SECRET_VARIABLE,
    GatewayConfig,
)
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.images import Images
from omnistage_operator.kinds import (
    CONFIG_MAP,
    DEPLOYMENT,
    SERVICE,
    Object,
)
from omnistage_operator.names import (
    CONTROL_TOKEN_KEY,
    STAGES_ANNOTATION,
    STREAM_SECRET_KEY,
    object_name,
    pipeline_selector,
    secret_name,
    stage_labels,
)
from omnistage_operator.observed import Observed, revision_of, stage_of
from omnistage_operator.render.objects import config_map, deployment, identity, owned
from omnistage_operator.render.pods import CONFIG_FOLDER, CONFIG_VOLUME, from_secret, pod_template

_FILE = "gateway.json"
_KEYS_FOLDER = "/var/run/omnistage/api-keys"


def gateway_objects(
    pipeline: OmniPipeline, stages: list[Object], observed: Observed, images: Images
) -> list[Object]:
    gateway = pipeline.spec.gateway
    settings = _settings(pipeline, stages, observed)
    config = config_map(pipeline, GATEWAY, {"data": {_FILE: settings}})
    arguments = ["--config", f"{CONFIG_FOLDER}/{_FILE}", "--selector", pipeline_selector(pipeline.name)]
    container: Object = {
        "name": "gateway",
        "image": images.gateway,
        "command": ["omnistage", "gateway", *arguments],
        "env": [
            from_secret(SECRET_VARIABLE, secret_name(pipeline.name), STREAM_SECRET_KEY),
            from_secret(CONTROL_TOKEN_VARIABLE, secret_name(pipeline.name), CONTROL_TOKEN_KEY),
        ],
        "ports": [{"name": "grpc", "containerPort": GRPC_PORT}] if gateway.grpc else [],
    }
    pod: Object = {"serviceAccountName": object_name(pipeline.name, GATEWAY)}
    if keys := gateway.api_keys_secret_ref:
        source = {"secretName": keys.name, "items": [{"key": keys.key, "path": "keys"}] if keys.key else None}
        pod["volumes"] = [
            {"name": "api-keys", "secret": {key: value for key, value in source.items() if value}}
        ]
        container["volumeMounts"] = [{"name": "api-keys", "mountPath": _KEYS_FOLDER, "readOnly": True}]
        container["env"].append({"name": API_KEYS_VARIABLE, "value": _KEYS_FOLDER})
    nodes = json.loads(settings)["graph"]["nodes"]
    needed = ",".join(name for node in nodes for name in (node["name"], *node.get("members", ())))
    template = merge(
        pod_template(gateway, config, images, container, pod),
        {"metadata": {"annotations": {STAGES_ANNOTATION: needed}}},
    )
    return [
        config,
        *identity(pipeline, GATEWAY),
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


def _service(pipeline: OmniPipeline) -> Object:
    service = pipeline.spec.gateway.service
    ports = [{"name": "http", "port": service.port, "targetPort": "http", "appProtocol": "http"}]
    if pipeline.spec.gateway.grpc:
        ports.append(
            {"name": "grpc", "port": GRPC_PORT, "targetPort": "grpc", "appProtocol": "kubernetes.io/h2c"}
        )
    spec = {
        "type": service.type,
        "selector": stage_labels(pipeline.name, GATEWAY),
        "ports": ports,
    }
    obj = owned(SERVICE, pipeline, GATEWAY, spec=spec)
    if service.annotations:
        obj["metadata"]["annotations"] = service.annotations
    return obj
