"""One pass over one pipeline: observe, render, apply, prune, report.

A pass never asks what changed: it compares all that there is with all that there should be. It relies on the
watch only to be spared some reads, and on nothing after an edit, a failure or `RESYNC_SECONDS`.
"""

import logging
from dataclasses import replace
from datetime import UTC, datetime
from time import monotonic

from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.parse import parse_pipeline
from omnistage.spec.pipeline import OmniPipeline
from omnistage_operator.apply import Applier
from omnistage_operator.client.api import Api, ApiError
from omnistage_operator.client.kinds import (
    AUTOSCALER,
    CONFIG_MAP,
    HTTP_ROUTE,
    LIMIT_RANGE,
    NETWORK_POLICY,
    OWNED,
    PIPELINE,
    POD,
    REPLICA_SET,
    RESOURCE_QUOTA,
    SCALED_OBJECT,
    Kind,
    Object,
    title_of,
)
from omnistage_operator.groups.keeper import GroupKeeper
from omnistage_operator.images import Images
from omnistage_operator.installation import Installation
from omnistage_operator.listings import Listings
from omnistage_operator.names import secret_name
from omnistage_operator.observed import (
    Observed,
    Reports,
    condition_of,
    content_of,
    is_controlled_by,
    is_leaving,
    quota_refusal_of,
    stage_of,
)
from omnistage_operator.prune import dismissed_autoscalers, prunable
from omnistage_operator.render import render
from omnistage_operator.render.layout import is_switching, layout_for
from omnistage_operator.scaling.fleet import Fleet
from omnistage_operator.secret import ensure_secret
from omnistage_operator.status.compute import status_of
from omnistage_operator.status.events import News, condition_news, event
from omnistage_operator.status.problems import Problem, problems_of

log = logging.getLogger(__name__)

RESYNC_SECONDS = 300
"""A settled pipeline is looked at this often, in case a watch missed something."""
BLOCKED_SECONDS = 15
"""What blocks a pipeline may be nothing that we watch, such as a quota or someone else's object."""
WAITING_SECONDS = 5
"""Some things call for action only once they have lasted, and no event says when that is."""
AFTER_WRITE_SECONDS = 0.5
"""One step can allow the next. Events that follow from it often ask for that pass sooner."""


class Reconciler:
    """For one pipeline name. Its passes must not overlap."""

    def __init__(self, api: Api, images: Images, namespace: str, name: str) -> None:
        self._api, self._images, self._namespace, self._name = api, images, namespace, name
        self._applier, self._listings = Applier(api), Listings(api, namespace, name)
        self._groups = GroupKeeper(api)
        self._content: Object | None = None
        """The pipeline's, as of the last pass."""
        self._resync_at = 0.0
        self._has_secret = False
        self.code_names: frozenset[str] = frozenset()
        """The user's ConfigMaps whose edits call for a pass."""
        self.fleet = Fleet()
        self.status: Object = {}

    def notice(self, kind: Kind, obj: Object, is_gone: bool) -> bool:
        """Whether the event calls for a pass. Most are the echo of one."""
        if kind == PIPELINE:
            return is_gone or (content_of(obj), obj.get("status")) != (self._content, self.status)
        return self._listings.notice(kind, obj, is_gone)

    def run(self, installation: Installation, reports: Reports) -> float | None:
        """Returns the seconds until the next pass, or None if the pipeline is gone."""
        document = self._api.get(PIPELINE, self._namespace, self._name)
        if document is None or document["metadata"].get("deletionTimestamp"):
            return None
        if content_of(document) != self._content or monotonic() >= self._resync_at:
            self._listings.forget()
            self._resync_at, self._has_secret = monotonic() + RESYNC_SECONDS, False
        if self._content is None and "status" not in document:
            self._listings.assume_empty()
        self._content = content_of(document)
        try:
            return self._pass(document, installation, reports)
        except Exception:
            self._resync_at = 0
            raise

    def _pass(self, document: Object, installation: Installation, reports: Reports) -> float:
        observed, refusal = self._observe(document, installation, reports), None
        self.fleet, runtime, has_written = Fleet.of(observed), {}, False
        try:
            pipeline = _parse(document)
            self._groups.wait_seconds = {stage.name: stage.rollout.wait_seconds for stage in pipeline.stages}
            if not is_switching(layout_for(pipeline), observed):
                observed, has_written = self._converge(document, pipeline, observed, installation)
                runtime = {"runtime": self._images.runtime_of(pipeline).manifest()}
        except Problem as problem:
            refusal = problem
        group_refusal = self._groups.run(observed, lambda news: self._announce(document, news))
        refusal = refusal or group_refusal
        status = status_of(document, observed, refusal, _now(), installation.trouble) | runtime
        self.status = status
        if status != document.get("status"):
            self._api.set_status(document, status)
            for news in condition_news(document, status):
                self._announce(document, news)
        if refusal and refusal.reason != "InvalidSpec":
            self._resync_at = 0
            return BLOCKED_SECONDS
        if has_written:
            return AFTER_WRITE_SECONDS
        is_waiting = self._groups.is_waiting or _is_waiting(observed)
        return WAITING_SECONDS if is_waiting else max(1, self._resync_at - monotonic())

    def _observe(self, document: Object, installation: Installation, reports: Reports) -> Observed:
        # Owners before what they make, so that a pod made meanwhile is never of a template that we missed.
        served = {SCALED_OBJECT: installation.has_keda, HTTP_ROUTE: installation.has_gateway_api}
        kinds = [kind for kind in OWNED if served.get(kind, True)]
        found = {kind: self._listings.find(kind) for kind in (*kinds, REPLICA_SET, POD)}
        uid = document["metadata"]["uid"]
        owned = [obj for kind in kinds for obj in found[kind] if is_controlled_by(obj, uid)]
        replica_sets = _made_by(owned, found[REPLICA_SET])
        # A pod that drains has outlived its ReplicaSet if its Deployment is gone, and still needs its files.
        pods = _made_by(replica_sets, found[POD])
        pods += [pod for pod in found[POD] if is_leaving(pod) and pod not in pods]
        is_refused = any(map(quota_refusal_of, replica_sets))
        return Observed(
            owned,
            replica_sets,
            pods,
            autoscalers=found[AUTOSCALER],
            limit_ranges=self._listings.find(LIMIT_RANGE),
            quotas=self._api.find(RESOURCE_QUOTA, self._namespace, "") if is_refused else (),
            reports=reports,
            was_ready=condition_of(document, "Ready").get("status") == "True",
            now=datetime.now(UTC),
            followers=_made_by(pods, found[POD]),
            group_policies=_made_by(pods, found[NETWORK_POLICY]),
        )

    def _converge(
        self, document: Object, pipeline: OmniPipeline, observed: Observed, installation: Installation
    ) -> tuple[Observed, bool]:
        """Returns what the cluster holds afterwards, and whether it has written any of that."""
        _check_triggers(pipeline, installation)
        if pipeline.spec.gateway.route and not installation.has_gateway_api:
            raise Problem(
                "InvalidSpec", "gateway.route: this cluster has no HTTPRoutes; install the Gateway API"
            )
        rendered = render(pipeline, replace(observed, code=self._code(pipeline)), self._images, installation)
        dismissed = dismissed_autoscalers(rendered, observed)
        # KEDA refuses even the trial of a ScaledObject while another HPA has its target.
        taken_over = {stage_of(obj) for obj in rendered if obj["kind"] == SCALED_OBJECT.name}
        for obj in dismissed:
            if stage_of(obj) in taken_over:
                self._api.delete(obj)
        changes = self._applier.plan(rendered, observed.owned)
        # No watch tells of a Secret that is deleted, but a pod that cannot start may.
        if (not self._has_secret or _is_waiting(observed)) and ensure_secret(self._api, pipeline, observed):
            self._announce(document, News("SecretCreated", f"secret/{secret_name(pipeline.name)}"))
        self._has_secret = True
        for obj in dismissed:
            self._api.delete(obj)
        written = self._applier.write(changes, self._listings.keep)
        if written:
            self._announce(document, News("Applied", ", ".join(map(title_of, written))))
        pruned = prunable(rendered, observed)
        for obj in pruned:
            self._api.delete(obj)
        if pruned:
            self._listings.forget()
            self._announce(document, News("Pruned", ", ".join(map(title_of, pruned))))
        stale = {title_of(obj) for obj in written + pruned}
        owned = [obj for obj in observed.owned if title_of(obj) not in stale] + written
        return replace(observed, owned=owned), bool(written)

    def _code(self, pipeline: OmniPipeline) -> dict[str, Object]:
        users = {name: stage for stage in pipeline.stages if (name := stage.source.code_config_map)}
        self.code_names = frozenset(users)  # before the reads, so that no edit falls between the two
        code = {}
        for name, stage in users.items():
            if not (source := self._api.get(CONFIG_MAP, self._namespace, name)):
                where = f"stage {stage.name!r}, {stage.engine}.configMapRef"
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


def _parse(document: Object) -> OmniPipeline:
    try:
        return parse_pipeline(document)
    except InvalidPipeline as error:
        raise Problem("InvalidSpec", str(error)) from None


def _check_triggers(pipeline: OmniPipeline, installation: Installation) -> None:
    counts = {f"stage {stage.name!r}": stage.autoscaling for stage in pipeline.stages}
    for who, scaling in (counts | {"the gateway": pipeline.spec.gateway.autoscaling}).items():
        if scaling and scaling.triggers and installation.provider != "keda":
            cause = f"only KEDA has triggers, and this cluster's provider is {installation.provider}"
            raise Problem(
                "InvalidSpec", f"{who}, autoscaling.triggers: {cause}; remove them, or install KEDA"
            )


def _is_waiting(observed: Observed) -> bool:
    is_blind = (
        condition_of(obj, "ScalingActive").get("reason", "").startswith("Failed")
        for obj in observed.autoscalers
    )
    problems = (problem for pod in observed.pods for problem in problems_of(pod))
    return bool(observed.quotas) or any(is_blind) or any(problems)


def _made_by(owners: list[Object], objects: list[Object]) -> list[Object]:
    uids = {owner["metadata"]["uid"] for owner in owners}
    return [
        obj
        for obj in objects
        if any(ref["uid"] in uids for ref in obj["metadata"].get("ownerReferences", []))
    ]


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
