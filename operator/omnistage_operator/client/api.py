"""The API server, spoken to in plain JSON through the `kubernetes` client's connection and credentials."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kubernetes

from omnistage_operator.client.kinds import PIPELINE, POD, Kind, Object, kind_of

FIELD_MANAGER = "omnistage-operator"
ONLY_IF_ABSENT = {"resourceVersion": "1"}
"""Apply has no "create only". But it ignores the version when it creates, and else fails on a wrong one."""
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUTS = (5, 30)  # to connect, and to read


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status, self.message = status, message

    @property
    def is_refusal(self) -> bool:
        """The object is at fault, so asking again at once will not help."""
        # Server-side apply answers an unknown field or a wrong type with a 500.
        return self.status in (400, 403, 413, 422) or "failed to create typed patch object" in self.message


class Api:
    """Blocking, and safe to share between threads."""

    def __init__(
        self, context: str | None = None, retries: int | None = None, timeouts: tuple[int, int] = _TIMEOUTS
    ) -> None:
        """Raises `kubernetes.config.ConfigException`."""
        self.before_write: Callable[[], None] = lambda: None
        """It may raise, to forbid the write."""
        self._timeouts = timeouts
        try:
            if context or os.environ.get("KUBECONFIG"):
                raise kubernetes.config.ConfigException
            kubernetes.config.load_incluster_config()
            self.namespace = _NAMESPACE_FILE.read_text().strip()
        except kubernetes.config.ConfigException:
            kubernetes.config.load_kube_config(context=context)
            contexts, current = kubernetes.config.list_kube_config_contexts()
            chosen = next((each for each in contexts if each["name"] == context), current)
            self.namespace = chosen["context"].get("namespace", "default")
        configuration = kubernetes.client.Configuration.get_default_copy()
        configuration.retries = retries
        self._client = kubernetes.client.ApiClient(configuration)

    def serves(self, kind: Kind) -> bool:
        """Whether discovery lists the kind."""
        try:
            resources = self._call("GET", f"/apis/{kind.api_version}")["resources"]
        except ApiError as error:
            if error.status == 404:
                return False
            raise
        return any(resource["name"] == kind.plural for resource in resources)

    def groups(self) -> set[str]:
        """Also those whose own server is down just now."""
        return {group["name"] for group in self._call("GET", "/apis")["groups"]}

    def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        try:
            return self._call("GET", _path(kind, namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def find(self, kind: Kind, namespace: str, selector: str, limit: int = 0) -> list[Object]:
        query = {"labelSelector": selector} | ({"limit": str(limit)} if limit else {})
        items = self._call("GET", _path(kind, namespace), query)["items"]
        return [item | {"apiVersion": kind.api_version, "kind": kind.name} for item in items]

    def through_pod(self, namespace: str, pod: str, port: int, page: str) -> Object:
        """A JSON page of a pod's, by way of the API server."""
        return self._call("GET", f"{_path(POD, namespace, f'{pod}:{port}')}/proxy/{page}", timeouts=(5, 5))

    def create(self, obj: Object, *, dry_run: bool = False) -> None:
        query = {"fieldManager": FIELD_MANAGER} | ({"dryRun": "All"} if dry_run else {})
        self._call("POST", _path(kind_of(obj), obj["metadata"]["namespace"]), query, obj)

    def patch(self, obj: Object, changes: Object, manager: str) -> None:
        """Under a manager other than ours, so that the next apply does not take the changes back."""
        self._call("PATCH", _path_of(obj), {"fieldManager": manager}, changes, "application/merge-patch+json")

    def apply(self, obj: Object, *, dry_run: bool = False, force: bool = True) -> Object:
        query = {"fieldManager": FIELD_MANAGER, "force": str(force).lower()}
        query |= {"dryRun": "All"} if dry_run else {}
        # JSON is YAML, and leaves no doubt about what is a string. Apply always refuses an unknown field:
        # `fieldValidation` would only have the body parsed again, for a repeated key.
        query["fieldValidation"] = "Ignore"
        return self._call("PATCH", _path_of(obj), query, json.dumps(obj), "application/apply-patch+yaml")

    def scale(self, deployment: Object, before: int, after: int) -> bool:
        """Does nothing, and returns false, if the count is no longer `before`."""
        patch = [
            {"op": "test", "path": "/spec/replicas", "value": before},
            {"op": "replace", "path": "/spec/replicas", "value": after},
        ]
        query = {"fieldManager": "omnistage-zero"}
        try:
            self._call("PATCH", _path_of(deployment), query, patch, "application/json-patch+json")
        except ApiError as error:
            if error.status not in (404, 422):
                raise
            return False
        return True

    def delete(self, obj: Object) -> None:
        """Deletes this very object, never another that has taken its name."""
        options = {"preconditions": {"uid": obj["metadata"]["uid"]}, "propagationPolicy": "Background"}
        try:
            self._call("DELETE", _path_of(obj), body=options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    def set_managed_fields(self, obj: Object, entries: list[Object]) -> None:
        """Fails if the object has changed since it was read."""
        metadata = {"resourceVersion": obj["metadata"]["resourceVersion"], "managedFields": entries}
        self._call("PATCH", _path_of(obj), None, {"metadata": metadata}, "application/merge-patch+json")

    def set_status(self, pipeline: Object, status: Object) -> None:
        metadata = pipeline["metadata"]
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        path = f"{_path(PIPELINE, metadata['namespace'], metadata['name'])}/status"
        self._call("PATCH", path, {"fieldManager": FIELD_MANAGER}, patch, "application/json-patch+json")

    def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Any = None,
        content_type: str = "application/json",
        timeouts: tuple[int, int] | None = None,
    ) -> Object:
        if method != "GET":
            self.before_write()
        request = self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = self._client.call_api(*request, _request_timeout=timeouts or self._timeouts)
        content = response.read()
        if response.status >= 300:
            raise ApiError(response.status, _message_in(content))
        answer: Object = json.loads(content)
        return answer


def _path(kind: Kind, namespace: str, name: str | None = None) -> str:
    """With no namespace: of an object that has none, or of all namespaces."""
    scope = f"/namespaces/{namespace}" if namespace else ""
    path = f"/{'apis' if kind.group else 'api'}/{kind.api_version}{scope}/{kind.plural}"
    return f"{path}/{name}" if name else path


def _path_of(obj: Object) -> str:
    return _path(kind_of(obj), obj["metadata"].get("namespace", ""), obj["metadata"]["name"])


def _message_in(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return content[:500].decode(errors="replace")
