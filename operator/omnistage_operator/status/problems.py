"""What stands in a pipeline's way, in words that say what to do."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Literal

from omnistage.spec.exits import GroupBroken, ImageTooOld, ModelUnavailable
from omnistage_operator.client.kinds import Object
from omnistage_operator.observed import condition_of, has_ended, is_leaving, is_ready, quota_refusal_of

Reason = Literal[
    # The spec cannot be applied.
    "InvalidSpec",
    "CodeNotFound",
    "NameConflict",
    "ObjectRefused",
    # A pod cannot run.
    "PodRefused",
    "Unschedulable",
    "ImagePullFailed",
    "ContainerNotCreated",
    "OutOfMemory",
    "ModelUnavailable",
    "ImageTooOld",
    "Crashing",
    "Evicted",
    # The count cannot follow the load.
    "MetricsMissing",
]
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
# Images from before `ImageTooOld` exit with 1 and pydantic's report, which has a code for each field.
_CONFIG_REPORT = re.compile(r"ValidationError: \d+ validation errors? for (?:Worker|Gateway)Config ")
_UNKNOWN_FIELD = re.compile(
    r"(\S+) (?:Extra|Input) [^\[]*\[type=(?:extra_forbidden|literal_error, input_value='([^']*)')"
)
_MAX_CAUSE = 400
_REPLACED_WITHIN = timedelta(minutes=1)
_MAKE_ROOM = (
    "Its old pod serves on; set `rollout.maxUnavailable: 1` to let it make room, with requests held meanwhile"
)


class Problem(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


def pod_problem(deployment: Object, pods: list[Object], is_last_kept: bool = False) -> Problem | None:
    """Why a Deployment lacks a pod that it wants, if that is anything but a slow start."""
    failure = condition_of(deployment, "ReplicaFailure")
    if quota_refusal_of(deployment):
        message = f"its pods are refused ({_cause(failure)}); raise the quota"
        return Problem("PodRefused", f"{message}. {_MAKE_ROOM}" if is_last_kept else message)
    if failure.get("status") == "True":
        advice = "check the namespace's quota, LimitRange and Pod Security level"
        return Problem("PodRefused", f"its pods are refused ({_cause(failure)}); {advice}")
    for pod in sorted(pods, key=lambda pod: (_ended_with_group(pod), pod["metadata"]["name"])):
        for problem in problems_of(pod):
            if is_last_kept and lacks_room(pod):
                return Problem(problem.reason, f"{problem.message}. {_MAKE_ROOM}")
            return problem
    return None


def _ended_with_group(pod: Object) -> bool:
    """Then another pod of its replica has the cause."""
    return any(
        _last_exit(container).get("exitCode") == GroupBroken.exit_code
        for container in pod.get("status", {}).get("containerStatuses", [])
    )


def _last_exit(container: Object) -> Object:
    """It counts while the container starts again too, or the status would flap with each try."""
    return (
        container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated") or {}
    )


def eviction(pods: list[Object]) -> Problem | None:
    """Among one revision's pods, one that its node has ended, while the pod in its place is not ready.

    Our pods never end by themselves. One that exits with 0 as it is evicted has no reason in its status.
    """
    pods = [pod for pod in pods if not is_leaving(pod)]
    starts = [pod.get("status", {}).get("startTime") for pod in pods if not (has_ended(pod) or is_ready(pod))]
    for pod in sorted(filter(has_ended, pods), key=_ended_at, reverse=True):
        if any(abs(datetime.fromisoformat(at) - _ended_at(pod)) < _REPLACED_WITHIN for at in starts if at):
            name, status = pod["metadata"]["name"], pod["status"]
            cause = _cause(status) if status.get("message") else f"see `kubectl describe pod {name}`"
            advice = "raise its `resources`, or keep models off the node's disk with `modelCache`"
            return Problem("Evicted", f"its node evicted a pod ({cause}); {advice}")
    return None


def _ended_at(pod: Object) -> datetime:
    """By the node's clock, as `startTime` is."""
    kinds = ("Ready", "PodReadyToStartContainers")
    changes = [condition_of(pod, kind).get("lastTransitionTime") for kind in kinds]
    return datetime.fromisoformat(max(filter(None, changes), default=pod["metadata"]["creationTimestamp"]))


def lacks_room(pod: Object) -> bool:
    """Whether a node would take the pod if another pod left."""
    scheduled = condition_of(pod, "PodScheduled")
    return scheduled.get("reason") == "Unschedulable" and "Insufficient" in scheduled.get("message", "")


def problems_of(pod: Object) -> Iterator[Problem]:
    if is_ready(pod):
        return
    scheduled = condition_of(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        cause = _cause(scheduled).partition(" preemption:")[0]
        is_volume = "persistentvolumeclaim" in cause.lower()
        advice = "check the claim" if is_volume else "add a node, or ask for less in `gpu` and `resources`"
        yield Problem("Unschedulable", f"no node fits ({cause}); {advice}")
    status = pod.get("status", {})
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if container.get("ready"):
            continue
        waiting = container.get("state", {}).get("waiting", {})
        ended = _last_exit(container)
        if waiting.get("reason") in _PULL_FAILURES:
            advice = "check its name and the pull secrets"
            yield Problem("ImagePullFailed", f"the image {container.get('image')} cannot be pulled; {advice}")
        elif waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
            advice = "check the Secrets and ConfigMaps that the spec names"
            yield Problem("ContainerNotCreated", f"its container cannot start ({_cause(waiting)}); {advice}")
        elif ended:
            yield _exit_problem(pod, container, ended)


def _exit_problem(pod: Object, container: Object, ended: Object) -> Problem:
    code, cause = ended.get("exitCode"), _cause(ended)
    said = cause.partition(": ")[2] or cause  # less the exception's type
    if ended.get("reason") == "OOMKilled":
        return Problem("OutOfMemory", "it ran out of memory; raise `resources.limits.memory`")
    if code == ModelUnavailable.exit_code:
        return Problem("ModelUnavailable", said.replace("HF_TOKEN", "`hubTokenSecretRef`"))
    if _CONFIG_REPORT.match(line := _last_line(ended)) and (unknown := _UNKNOWN_FIELD.findall(line)):
        code, said = ImageTooOld.exit_code, str(ImageTooOld(unknown))[:_MAX_CAUSE]
    if code == ImageTooOld.exit_code:
        advice = "remove or raise `runtimeVersion`, or build your own `image` again on a newer one of ours"
        return Problem("ImageTooOld", f"{said} ({container.get('image')}); {advice}")
    if "out of memory" in cause.lower():  # CUDA's words, which an engine's processes pass on only as text
        advice = "use a larger GPU, or lower `max-model-len` or `max-num-seqs`"
        return Problem("OutOfMemory", f"it ran out of memory ({cause}); {advice}")
    advice = f"see `kubectl logs --previous {pod['metadata']['name']} -c {container['name']}`"
    return Problem("Crashing", f"it exited with code {code} ({cause}); {advice}")


def _cause(state: Object) -> str:
    return _last_line(state)[:_MAX_CAUSE] or "no message"


def _last_line(state: Object) -> str:
    """Which is where a worker puts its fatal cause."""
    lines = str(state.get("message") or "").strip().splitlines()
    return lines[-1] if lines else ""
