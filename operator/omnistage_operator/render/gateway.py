"""The gateway's configuration, identity, Service and Deployment."""

import json

from omnistage.spec.base import GATEWAY
from omnistage.spec.configs import (
    API_KEYS_VARIABLE,
    CONTROL_TOKEN_VARIABLE,
    DATA_VARIABLE,
    GRPC_PORT,
    HTTP_PORT,
    PUBLIC_PORT,
    SECRET_VARIABLE,
    TOKENIZER_PATHS,
    GatewayConfig,
)
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.client.kinds import CONFIG_MAP, DEPLOYMENT, HTTP_ROUTE, SERVICE, Object
from omnistage_operator.images import Images
from omnistage_operator.installation import Installation
from omnistage_operator.names import (
    CONTROL_TOKEN_KEY,
    LAYOUT_LABEL,
    STAGES_ANNOTATION,
    STREAM_SECRET_KEY,
    gateway_pods_name,
    layout_selector,
    object_name,
    secret_name,
    stage_labels,
)
from omnistage_operator.observed import Observed, layout_of, revision_of, stage_of
from omnistage_operator.render.objects import config_map, deployment, identity, owned
from omnistage_operator.render.pods import CONFIG_FOLDER, CONFIG_VOLUME, USER_ID, from_secret, pod_template
from omnistage_operator.render.resources import GATEWAY_REQUESTS, with_defaults
from omnistage_operator.render.rollout import must_make_room, wanted_replicas

_FILE = "gateway.json"
_DATA_FOLDER = "/var/lib/omnistage"
_KEYS_FOLDER = "/var/run/omnistage/api-keys"


def gateway_objects(
    pipeline: OmniPipeline,
    layout: str,
    stages: list[Object],
    observed: Observed,
    images: Images,
    installation: Installation,
) -> tuple[Object, list[Object]]:
    """Its Deployment, and the other objects that it needs."""
    gateway = pipeline.gateway
    layout, settings = _routing(pipeline, layout, stages, observed)
    config = config_map(pipeline, GATEWAY, {"data": {_FILE: settings}})
    arguments = ["--config", f"{CONFIG_FOLDER}/{_FILE}", "--selector", layout_selector(pipeline.name, layout)]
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
        items = {"items": [{"key": keys.key, "path": "keys"}]} if keys.key else {}
        pod["volumes"] = [{"name": "api-keys", "secret": {"secretName": keys.name, **items}}]
        container["volumeMounts"] = [{"name": "api-keys", "mountPath": _KEYS_FOLDER, "readOnly": True}]
        container["env"].append({"name": API_KEYS_VARIABLE, "value": _KEYS_FOLDER})
    if storage := gateway.storage:
        claim = {"name": "data", "persistentVolumeClaim": {"claimName": storage.claim_name}}
        pod.setdefault("volumes", []).append(claim)
        pod["securityContext"] = {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
        container.setdefault("volumeMounts", []).append({"name": "data", "mountPath": _DATA_FOLDER})
        container["env"].append({"name": DATA_VARIABLE, "value": _DATA_FOLDER})
    nodes = json.loads(settings)["graph"]["nodes"]
    needed = ",".join(name for node in nodes for name in (node["name"], *node.get("members", ())))
    template = pod_template(pipeline, GATEWAY, gateway, config, images, installation, container, pod)
    template = merge(
        with_defaults(template, container["name"], GATEWAY_REQUESTS, observed.limit_ranges),
        {"metadata": {"labels": {LAYOUT_LABEL: layout}, "annotations": {STAGES_ANNOTATION: needed}}},
    )
    services = [_service(pipeline, observed), _pods_service(pipeline), *_http_routes(pipeline)]
    return deployment(pipeline, GATEWAY, template), [config, *identity(pipeline, GATEWAY), *services]


def _routing(
    pipeline: OmniPipeline, layout: str, stages: list[Object], observed: Observed
) -> tuple[str, str]:
    """A gateway that serves keeps its layout and settings until the new layout can take its load."""
    wanted, running = (layout, GatewayConfig.of(pipeline).to_json()), _running(observed)
    if not running or running[0] == layout or not observed.is_serving():
        return wanted
    waits = {stage.name: stage.rollout.wait_seconds for stage in pipeline.stages}
    deployments = (obj for obj in stages if obj["kind"] == DEPLOYMENT.name)
    return (
        wanted if all(_can_take_over(obj, waits[stage_of(obj)], observed) for obj in deployments) else running
    )


def _can_take_over(deployment: Object, wait_seconds: int, observed: Observed) -> bool:
    stage = stage_of(deployment)
    new = len(observed.ready_pods(stage, revision_of(deployment)))
    old = 0 if must_make_room(deployment, wait_seconds, observed) else len(observed.ready_pods(stage)) - new
    return new >= min(wanted_replicas(deployment, observed), max(1, old))


def _running(observed: Observed) -> tuple[str, str] | None:
    if live := observed.deployment(GATEWAY):
        template = live["spec"]["template"]
        for volume in template["spec"].get("volumes", []):
            config = observed.named(CONFIG_MAP, volume.get("configMap", {}).get("name", ""))
            if volume["name"] == CONFIG_VOLUME and config and _FILE in config.get("data", {}):
                return layout_of(template), config["data"][_FILE]
    return None


def _service(pipeline: OmniPipeline, observed: Observed) -> Object:
    service = pipeline.spec.gateway.service
    target = PUBLIC_PORT if service.type != "ClusterIP" and _has_public_port(pipeline, observed) else "http"
    ports = [{"name": "http", "port": service.port, "targetPort": target, "appProtocol": "http"}]
    if pipeline.spec.gateway.grpc:
        ports.append(
            {"name": "grpc", "port": GRPC_PORT, "targetPort": "grpc", "appProtocol": "kubernetes.io/h2c"}
        )
    spec = {"type": service.type, "selector": stage_labels(pipeline.name, GATEWAY), "ports": ports}
    obj = owned(SERVICE, pipeline, GATEWAY, spec=spec)
    if service.annotations:
        obj["metadata"]["annotations"] = service.annotations
    return obj


def _has_public_port(pipeline: OmniPipeline, observed: Observed) -> bool:
    """While no gateway says, a Service stays as it is."""
    if observed.reports.has_public_port is not None:
        return observed.reports.has_public_port
    live = observed.named(SERVICE, object_name(pipeline.name, GATEWAY))
    if not live or live["spec"].get("type") == "ClusterIP":
        return True
    return any(port.get("targetPort") == PUBLIC_PORT for port in live["spec"]["ports"])


def _http_routes(pipeline: OmniPipeline) -> list[Object]:
    """`/metrics`, `/load` and `/control` stay inside the cluster."""
    if not (route := (gateway := pipeline.spec.gateway).route):
        return []
    paths = [("PathPrefix", "/v1"), *(("Exact", path) for path in ("/openapi.json", *TOKENIZER_PATHS))]
    paths += [("Exact", "/"), ("PathPrefix", "/playground")] if gateway.playground else []
    rule = {
        "matches": [{"path": {"type": type_, "value": path}} for type_, path in paths],
        "backendRefs": [{"name": object_name(pipeline.name, GATEWAY), "port": gateway.service.port}],
        # None, since the gateway bounds its own. Envoy's default of 15 s would cut a stream or a session.
        "timeouts": {"request": "0s"},
    }
    return [owned(HTTP_ROUTE, pipeline, GATEWAY, spec=route.manifest() | {"rules": [rule]})]


def _pods_service(pipeline: OmniPipeline) -> Object:
    """Headless: a service mesh lets the operator call one pod only by way of such a Service."""
    ports = [{"name": "http", "port": HTTP_PORT, "appProtocol": "http"}]
    spec = {"clusterIP": "None", "selector": stage_labels(pipeline.name, GATEWAY), "ports": ports}
    obj = owned(SERVICE, pipeline, GATEWAY, spec=spec)
    obj["metadata"]["name"] = gateway_pods_name(pipeline.name)
    return obj
