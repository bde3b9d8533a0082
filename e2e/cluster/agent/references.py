"""Looks up what a Pod's spec refers to: ConfigMaps, Secrets and its own fields."""

import base64
import json
import math
import re

from kubernetes.utils.quantity import parse_quantity

from e2e.cluster import network
from e2e.cluster.agent.api import Api, ApiError, Object


class ConfigError(Exception):
    """A container cannot start until the cluster changes. The message goes into its status."""


class References:
    def __init__(self, api: Api, pod: Object) -> None:
        self.api = api
        self.pod = pod
        self.pod_address = ""

    def path(self, plural: str) -> str:
        return f"/api/v1/namespaces/{self.pod['metadata']['namespace']}/{plural}"

    async def data(self, kind: str, reference: Object) -> dict[str, bytes]:
        """The contents of a `configMap` or `secret`."""
        name = reference.get("name") or reference["secretName"]
        try:
            item = await self.api.insist("GET", f"{self.path(kind.lower() + 's')}/{name}")
        except ApiError as error:
            if error.status == 404 and reference.get("optional"):
                return {}
            raise ConfigError(str(error)) from None
        plain = {} if kind == "secret" else item.get("data", {})
        encoded = item.get("data" if kind == "secret" else "binaryData", {})
        return {k: v.encode() for k, v in plain.items()} | {
            k: base64.b64decode(v) for k, v in encoded.items()
        }

    def downward(self, source: Object, container: str = "") -> str:
        """The value of a `fieldRef` or `resourceFieldRef`."""
        if reference := source.get("resourceFieldRef"):
            return self._resource(reference, reference.get("containerName") or container)
        path = source["fieldRef"]["fieldPath"]
        if path in ("status.podIP", "status.podIPs"):
            return self.pod_address
        if path in ("status.hostIP", "status.hostIPs"):
            return str(network.HOST)
        if match := re.fullmatch(r"metadata\.(labels|annotations)(?:\['(.+)'\])?", path):
            entries = self.pod["metadata"].get(match[1], {})
            if match[2]:
                return str(entries.get(match[2], ""))
            return "\n".join(f"{key}={json.dumps(value)}" for key, value in sorted(entries.items()))
        section, name = path.split(".")
        return str(self.pod[section][name])

    def _resource(self, reference: Object, container: str) -> str:
        spec = self.pod["spec"]
        owner = next(c for c in spec["containers"] + spec.get("initContainers", []) if c["name"] == container)
        section, name = reference["resource"].split(".", 1)
        amount = owner["resources"].get(section, {}).get(name)
        if amount is None and section == "limits":
            raise ConfigError(
                f"The test node agent does not implement a resourceFieldRef to unset limits.{name}."
            )
        return str(
            math.ceil(parse_quantity(amount or 0) / (parse_quantity(reference.get("divisor", 1)) or 1))
        )
