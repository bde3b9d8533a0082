"""The default StorageClass, which gives each PersistentVolumeClaim a new folder."""

import logging
from pathlib import Path

from e2e.cluster.agent.api import Api, ApiError, Object

log = logging.getLogger(__name__)

_CLASS = "standard"


async def provision_claims(api: Api, folder: Path) -> None:
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    storage_class = {"metadata": {"name": _CLASS, "annotations": default}, "provisioner": "omnistage.io/e2e"}
    await api.insist("POST", "/apis/storage.k8s.io/v1/storageclasses", storage_class)
    async for claim, exists in api.follow("/api/v1/persistentvolumeclaims"):
        if exists and claim["spec"].get("storageClassName") == _CLASS and not claim["spec"].get("volumeName"):
            try:
                await api.insist("POST", "/api/v1/persistentvolumes", _volume(claim, folder))
            except ApiError as error:
                if error.status != 409:  # the claim has changed again before it was bound
                    log.warning("Could not provision %s: %s", claim["metadata"]["name"], error)


def _volume(claim: Object, folder: Path) -> Object:
    name = f"pvc-{claim['metadata']['uid']}"
    return {
        "metadata": {"name": name},
        "spec": {
            "storageClassName": _CLASS,
            "accessModes": claim["spec"]["accessModes"],
            "capacity": claim["spec"]["resources"]["requests"],
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": str(folder / name), "type": "DirectoryOrCreate"},
        },
    }
