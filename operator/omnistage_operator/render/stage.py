"""A stage's configuration, Service and Deployment."""

from omnistage.spec.conductors import members_of
from omnistage.spec.configs import HTTP_PORT, SECRET_VARIABLE, STREAM_PORT, STREAM_PORT_NAME, WorkerConfig
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.pods import Gpu
from omnistage.spec.stage import Stage
from omnistage_operator.images import Images
from omnistage_operator.kinds import SERVICE, Object
from omnistage_operator.names import (
    STREAM_SECRET_KEY,
    object_name,
    pipeline_selector,
    secret_name,
    stage_labels,
)
from omnistage_operator.observed import Observed
from omnistage_operator.render.objects import config_map, deployment, identity, owned
from omnistage_operator.render.pods import CONFIG_FOLDER, USER_ID, from_secret, pod_template

CODE_FOLDER = "/opt/omnistage/code"
MODELS_FOLDER = "/models"
_SHM_GIB_PER_GPU = 4
_ENV = {
    "HOME": "/cache",
    "XDG_CACHE_HOME": "/cache",
    "HF_HOME": "/cache/huggingface",
    "USER": "omnistage",  # torch asks for a user name, and a user's image may have none for our user ID
}


def stage_objects(pipeline: OmniPipeline, stage: Stage, observed: Observed, images: Images) -> list[Object]:
    settings = WorkerConfig.of(pipeline, stage).to_json()
    config = config_map(pipeline, stage.name, {"data": {"worker.json": settings}})
    objects = [config, _service(pipeline, stage)]
    container, pod = _container(pipeline, stage, images), _pod(stage)
    if stage.vllm_omni and stage.is_conductor:
        objects += identity(pipeline, stage.name)
        pod |= {
            "serviceAccountName": object_name(pipeline.name, stage.name),
            "automountServiceAccountToken": True,
        }
        container["command"] += ["--selector", pipeline_selector(pipeline.name)]
        container["image"] = stage.image or images.worker(
            members_of(stage.vllm_omni.model, pipeline.stages)[0]
        )
    if stage.python and stage.python.config_map_ref:
        name = stage.python.config_map_ref.name
        # Pods mount a copy: an edit then rolls the stage, and a broken edit never reaches the old pods.
        if source := observed.code.get(name):
            files = {key: source[key] for key in ("data", "binaryData") if source.get(key)}
            objects.append(config_map(pipeline, stage.name, files))
            name = objects[-1]["metadata"]["name"]
        container["command"] += ["--code", CODE_FOLDER]
        container["volumeMounts"].append({"name": "code", "mountPath": CODE_FOLDER, "readOnly": True})
        pod["volumes"].append({"name": "code", "configMap": {"name": name}})
    if cache := pipeline.spec.model_cache:
        claim = {"claimName": cache.claim_name, "readOnly": cache.read_only}
        pod["volumes"].append({"name": "models", "persistentVolumeClaim": claim})
        pod["securityContext"] = {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
        mount = {"name": "models", "mountPath": MODELS_FOLDER, "readOnly": cache.read_only}
        container["volumeMounts"].append(mount)
    if stage.gpu:
        container["resources"] = {"limits": {stage.gpu.resource: str(stage.gpu.count)}}
        pod |= _placement(stage.gpu)
    template = pod_template(stage, config, images, container, pod)
    return [*objects, deployment(pipeline, stage.name, stage.replicas, template)]


def _container(pipeline: OmniPipeline, stage: Stage, images: Images) -> Object:
    values = dict(_ENV)
    if (cache := pipeline.spec.model_cache) and cache.read_only:
        values |= {"HF_HUB_CACHE": f"{MODELS_FOLDER}/huggingface/hub", "HF_HUB_OFFLINE": "1"}
    elif cache:
        values["HF_HOME"] = f"{MODELS_FOLDER}/huggingface"
    env = [{"name": name, "value": value} for name, value in values.items()]
    if token := pipeline.spec.hub_token_secret_ref:
        env.append(from_secret("HF_TOKEN", token.name, token.key or "token"))
    env.append(from_secret(SECRET_VARIABLE, secret_name(pipeline.name), STREAM_SECRET_KEY))
    return {
        "name": "worker",
        "image": images.worker(stage),
        "command": ["omnistage", "worker", "--config", f"{CONFIG_FOLDER}/worker.json"],
        "env": merge(env, [variable.manifest() for variable in stage.env], "env"),
        "ports": [
            {"name": STREAM_PORT_NAME, "containerPort": STREAM_PORT},
        ],
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "cache", "mountPath": "/cache"}],
    }


def _pod(stage: Stage) -> Object:
    # The runtime's 64 MB are too little for vLLM's queues. Only what is written counts as memory.
    shm_gib = _SHM_GIB_PER_GPU * stage.gpu.count if stage.gpu else 1
    return {
        "automountServiceAccountToken": False,
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{shm_gib}Gi"}},
            {"name": "cache", "emptyDir": {}},
        ],
    }


def _placement(gpu: Gpu) -> Object:
    """The limit alone keeps the pod on GPU nodes. No node label is common to all clouds, so we add none."""
    # A node that offers MIG slices is still tainted with the vendor's plain resource name.
    taints = sorted({gpu.resource, f"{gpu.resource.partition('/')[0]}/gpu"})
    return {
        "tolerations": [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints],
        "nodeSelector": gpu.node_selector or None,
    }


def _service(pipeline: OmniPipeline, stage: Stage) -> Object:
    """Headless: it exists for its EndpointSlices, which inherit its labels."""
    ports = [
        {"name": STREAM_PORT_NAME, "port": STREAM_PORT, "appProtocol": "tcp"},
        {"name": "http", "port": HTTP_PORT, "appProtocol": "http"},
    ]
    spec = {"clusterIP": "None", "selector": stage_labels(pipeline.name, stage.name), "ports": ports}
    return owned(SERVICE, pipeline, stage.name, spec=spec)
