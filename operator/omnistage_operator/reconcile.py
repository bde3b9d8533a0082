"""One pass over one pipeline: observe, render, apply, prune, report.

A pass never asks what changed. It reads the API server afresh, so it is right after any event, or none.
"""

import logging
from dataclasses import replace
from datetime import UTC, datetime

from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.parse import parse_pipeline
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.api import Api, ApiError
from omnistage_operator.apply import Applier
from omnistage_operator.events import News, condition_news, event
from omnistage_operator.images import Images
from omnistage_operator.kinds import CONFIG_MAP, OWNED, PIPELINE, POD, REPLICA_SET, Object, title_of
from omnistage_operator.names import pipeline_selector, secret_name
from omnistage_operator.observed import Observed, is_controlled_by
from omnistage_operator.problems import Problem
from omnistage_operator.prune import prunable
from omnistage_operator.render import render
from omnistage_operator.secret import ensure_secret
from omnistage_operator.status import status_of

log = logging.getLogger(__name__)

RESYNC_SECONDS = 300
"""A settled pipeline is looked at this often, in case a watch missed something."""
BLOCKED_SECONDS = 15
"""What blocks a pipeline may be nothing that we watch, such as a quota or someone else's object."""


class Reconciler:
    """For one pipeline name. Its passes must not overlap."""

    def __init__(self, api: Api, images: Images, namespace: str, name: str) -> None:
        self._api, self._images, self._namespace, self._name = api, images, namespace, name
        self._applier = Applier(api)
        self.code_names: frozenset[str] = frozenset()
        """The user's ConfigMaps whose edits call for a pass."""

    def run(self) -> float | None:
        """Returns the seconds until the next pass, or None if the pipeline is gone."""
        document = self._api.get(PIPELINE, self._namespace, self._name)
        if document is None or document["metadata"].get("deletionTimestamp"):
            return None
        observed, refusal = self._observe(document["metadata"]["uid"]), None
        try:
            observed = self._converge(document, observed)
        except Problem as problem:
            refusal = problem
        status = status_of(document, observed, refusal, _now())
        if status != document.get("status"):
            self._api.set_status(document, status)
            for news in condition_news(document, status):
                self._announce(document, news)
        return BLOCKED_SECONDS if refusal and refusal.reason != "InvalidSpec" else RESYNC_SECONDS

    def _observe(self, uid: str) -> Observed:
        # Owners before what they make, so that a pod made meanwhile is never of a template that we missed.
        found = {
            kind: self._api.find(kind, self._namespace, pipeline_selector(self._name))
            for kind in (*OWNED, REPLICA_SET, POD)
        }
        owned = [obj for kind in OWNED for obj in found[kind] if is_controlled_by(obj, uid)]
        replica_sets = _made_by(owned, found[REPLICA_SET])
        # A pod that drains has outlived its ReplicaSet if its Deployment is gone, and still needs its files.
        pods = _made_by(replica_sets, found[POD])
        pods += [pod for pod in found[POD] if pod["metadata"].get("deletionTimestamp") and pod not in pods]
        return Observed(owned, replica_sets, pods)

    def _converge(self, document: Object, observed: Observed) -> Observed:
        """Returns what the cluster holds afterwards."""
        try:
            pipeline = parse_pipeline(document)
        except InvalidPipeline as error:
            raise Problem("InvalidSpec", str(error)) from None
        rendered = render(pipeline, replace(observed, code=self._code(pipeline)), self._images)
        written = self._applier.apply(rendered, observed.owned)
        if ensure_secret(self._api, pipeline, observed):
            self._announce(document, News("SecretCreated", f"secret/{secret_name(pipeline.name)}"))
        if written:
            self._announce(document, News("Applied", ", ".join(map(title_of, written))))
        pruned = prunable(rendered, observed)
        for obj in pruned:
            self._api.delete(obj)
        if pruned:
            self._announce(document, News("Pruned", ", ".join(map(title_of, pruned))))
        stale = {title_of(obj) for obj in written + pruned}
        return replace(
            observed, owned=[obj for obj in observed.owned if title_of(obj) not in stale] + written
        )

    def _code(self, pipeline: OmniPipeline) -> dict[str, Object]:
        users = {
            stage.python.config_map_ref.name: stage.name
            for stage in pipeline.stages
            if stage.python and stage.python.config_map_ref
        }
        self.code_names = frozenset(users)  # before the reads, so that no edit falls between the two
        code = {}
        for name, stage in users.items():
            if not (source := self._api.get(CONFIG_MAP, self._namespace, name)):
                where = f"stage {stage!r}, python.configMapRef"
                advice = f"run `kubectl create configmap {name} --from-file=FILE.py` in this namespace"
                raise Problem("CodeNotFound", f"{where}: there is no ConfigMap {name!r}; {advice}")
            code[name] = source
        return code

    def _announce(self, document: Object, news: News) -> None:
        level = logging.WARNING if news.is_warning else logging.INFO
        log.log(level, "%s/%s: %s: %s", self._namespace, self._name, news.reason, news.message)
        try:
            self._api.create(event(document, news, _now()))
        except ApiError as error:
            log.warning("%s/%s: could not record an Event: %s", self._namespace, self._name, error)


def _made_by(owners: list[Object], objects: list[Object]) -> list[Object]:
    uids = {owner["metadata"]["uid"] for owner in owners}
    return [
        obj
        for obj in objects
        if any(ref["uid"] in uids for ref in obj["metadata"].get("ownerReferences", []))
    ]


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
