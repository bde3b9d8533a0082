"""What all our pods share: they fit the `restricted` Pod Security Standard, on a read-only root."""

from omnistage.spec.base import REVISION_LABEL
from omnistage.spec.configs import HTTP_PORT
from omnistage.spec.fields.pods import PodFields, Resources
from omnistage.spec.merge import merge
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.client.kinds import Object
from omnistage_operator.images import Images
from omnistage_operator.installation import Installation
from omnistage_operator.names import stage_labels

CONFIG_FOLDER = "/etc/omnistage"
CONFIG_VOLUME = "config"
USER_ID = 65532
LIVENESS_FAILURES = 3
PROBE_SECONDS = 5
_EXIT_SECONDS = 15
"""Past `drainSeconds`: for an engine to close."""
_DAY = 86_400


def pod_template(
    pipeline: OmniPipeline,
    stage: str,
    fields: PodFields,
    config: Object,
    images: Images,
    installation: Installation,
    container: Object,
    pod: Object,
) -> Object:
    """`container` and `pod` are laid over the shared parts, and the user's `podTemplate` over it all."""
    base = {
        "name": container["name"],
        "imagePullPolicy": images.pull_policy,
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        # Liveness starts only once this has passed, so no probe kills a model that is slow to load.
        "startupProbe": _probe("/readyz", period=1, failures=_DAY),
        "readinessProbe": _probe("/readyz", period=2, failures=3),
        "livenessProbe": {
            **_probe("/healthz", period=10, failures=LIVENESS_FAILURES),
            # Or a process that is stuck, and so cannot drain, would keep its requests for `drainSeconds`.
            "terminationGracePeriodSeconds": _EXIT_SECONDS,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": CONFIG_VOLUME, "mountPath": CONFIG_FOLDER, "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }
    container = merge(base, container)
    if resources := _resources(fields.resources):
        container["resources"] = merge(resources, container.get("resources", {}))
    spec = {
        "containers": [container],
        # A Service named after an engine would inject NAME_PORT=tcp://..., which it may read as a setting.
        "enableServiceLinks": False,
        # PID 1 never gets a SIGTERM that comes before its handler, and would run on for the whole grace.
        "shareProcessNamespace": True,
        "terminationGracePeriodSeconds": fields.drain_seconds + _EXIT_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [
            {"name": CONFIG_VOLUME, "configMap": {"name": config["metadata"]["name"]}},
            {"name": "tmp", "emptyDir": {}},
        ],
        "topologySpreadConstraints": [_spread(pipeline, stage)],
        "imagePullSecrets": [{"name": name} for name in images.pull_secrets] or None,
    }
    spec = merge(spec, pod)
    if installation.is_openshift:
        spec = merge(spec, {"securityContext": dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"))})
    template: Object = merge({"spec": spec}, fields.pod_template or {})
    return template


def from_secret(variable: str, secret: str, key: str) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def from_field(variable: str, path: str) -> Object:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _spread(pipeline: OmniPipeline, stage: str) -> Object:
    """A wish, never a demand: a GPU is too rare to pass over for being on the wrong node."""
    return {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": stage_labels(pipeline.name, stage)},
        "matchLabelKeys": [REVISION_LABEL],
    }


def _probe(path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": PROBE_SECONDS,
        "failureThreshold": failures,
    }


def _resources(resources: Resources | None) -> Object:
    return {
        side: {name: str(amount).removesuffix(".0") for name, amount in amounts.items()}
        for side, amounts in (resources.manifest() if resources else {}).items()
    }
