"""What `omnistage status` prints. It reads with the user's own rights, and needs no operator."""

import json
from concurrent.futures import ThreadPoolExecutor

import kubernetes
from urllib3.exceptions import HTTPError

from omnistage.spec.base import GATEWAY, REQUEST
from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.parse import parse_pipeline
from omnistage_operator.client.api import Api, ApiError
from omnistage_operator.client.kinds import PIPELINE, POD, Object
from omnistage_operator.names import pipeline_selector
from omnistage_operator.observed import condition_of
from omnistage_operator.scaling.depth import Load, Source, add_up, sources_in

_COLUMNS = ("STAGE", "READS", "OUTPUT", "READY", "SCALE", "QUEUE", "NOTE")


class CannotLook(Exception):
    pass


class Overview:
    def __init__(self, context: str | None, namespace: str | None, name: str | None) -> None:
        """The namespace "" is all of them, and none is the kubeconfig's."""
        try:
            self._api = Api(context, retries=0)
        except kubernetes.config.ConfigException as error:
            raise CannotLook(f"no cluster to talk to ({error}); set KUBECONFIG") from None
        self._namespace = self._api.namespace if namespace is None else namespace
        self._name = name

    def text(self) -> str:
        try:
            found = self._api.find(PIPELINE, self._namespace, "")
            chosen = [each for each in found if self._name in (None, each["metadata"]["name"])]
            texts = [describe(document, self._loads(document)) for document in chosen]
        except ApiError as error:
            absent = "the cluster has no OmniPipeline CRD; install the chart"
            raise CannotLook(absent if error.status == 404 else error.message) from None
        except HTTPError as error:
            raise CannotLook(f"the API server does not answer: {error}") from None
        where = f"the namespace {self._namespace!r}" if self._namespace else "any namespace"
        if self._name and not chosen:
            raise CannotLook(f"there is no pipeline {self._name!r} in {where}")
        return "\n\n".join(texts) or f"There is no pipeline in {where}."

    def _loads(self, document: Object) -> dict[str, Load]:
        namespace, name = document["metadata"]["namespace"], document["metadata"]["name"]

        def page(source: Source) -> bytes | str:
            try:
                return json.dumps(self._api.through_pod(namespace, source.pod, source.port, "load")).encode()
            except ApiError as error:
                return (
                    "you lack the right to get pods/proxy"
                    if error.status == 403
                    else f"status {error.status}"
                )
            except (HTTPError, ValueError):
                return "the API server cannot reach it"

        sources = sources_in(self._api.find(POD, namespace, pipeline_selector(name)))
        with ThreadPoolExecutor(8) as threads:
            pages = dict(zip(sources, threads.map(page, sources), strict=True))
        return add_up([row["name"] for row in _rows_of(document)], _conducted(document), pages)


def describe(document: Object, loads: dict[str, Load]) -> str:
    metadata, status = document["metadata"], document.get("status") or {}
    title = f"{metadata['namespace']}/{metadata['name']}"
    if not (ready := condition_of(document, "Ready")):
        return f"{title}: no status yet; is the operator running, and does it serve this namespace?"
    lines = [f"{title}: {'ready' if ready['status'] == 'True' else 'not ready'} ({ready['reason']})"]
    lines[0] += f"  {status['url']}" if "url" in status else ""
    written = {stage["name"]: stage for stage in document["spec"]["stages"]}
    rows = _rows_of(document)
    table = [_COLUMNS, *(_cells(row, written.get(row["name"]), loads[row["name"]]) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines += ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table if rows]
    if status["observedGeneration"] != metadata["generation"]:
        lines.append("The operator has not yet seen the latest spec.")
    for kind in ("Progressing", "Degraded"):
        if (condition := condition_of(document, kind))["status"] == "True":
            lines.append(f"{kind} ({condition['reason']}): {condition['message']}")
    if limit := status.get("bottleneck"):
        lines.append(f"Stage {limit['stage']!r} limits the pipeline: {limit['message']}")
    if cause := next((load.unknown for load in loads.values() if load.unknown), None):
        lines.append(f"Queue depth unknown: {cause}")
    # A pod's last words are in these messages, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _rows_of(document: Object) -> list[Object]:
    status = document.get("status") or {}
    return [*status.get("stages", []), *([status[GATEWAY]] if GATEWAY in status else [])]


def _conducted(document: Object) -> dict[str, list[str]]:
    try:
        graph = parse_pipeline(document).graph
    except InvalidPipeline:
        return {}
    callers = {node.name: graph.callers_of(node.name) for node in graph.nodes}
    return callers | {member: [node.name] for node in graph.nodes for member in node.members}


def _cells(row: Object, stage: Object | None, load: Load) -> tuple[str, ...]:
    notes = [row.get("reason")]
    if stage and "colocateWith" in stage:
        notes.append(f"in the pods of {stage['colocateWith']}")
    if "ceiling" in row:
        notes.append(f"GPUs for {row['ceiling']}")
    if load.sleeping:
        notes.append(f"{load.sleeping} asleep")
    if row["updatedReplicas"] < row["replicas"]:
        notes.append(f"{row['updatedReplicas']} up to date")
    if not row["replicas"] and row.get("minReplicas") == 0:
        notes.append("wakes on demand")
    return (
        row["name"],
        ", ".join(stage.get("inputs", [REQUEST])) if stage else "-",
        (stage or {}).get("output", "-"),
        f"{row['readyReplicas']}/{row['replicas']}",
        f"{row['minReplicas']}-{row['maxReplicas']}" if "maxReplicas" in row else "fixed",
        "?" if load.unknown else f"{load.depth:.1f}",
        "; ".join(filter(None, notes)),
    )
