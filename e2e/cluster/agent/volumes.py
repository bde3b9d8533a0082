"""A pod's volumes: folders that its containers mount, kept up to date as the kubelet keeps them."""

import asyncio
import ctypes
import logging
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kubernetes.utils.quantity import parse_quantity

from e2e.cluster.agent.api import ApiError, Object
from e2e.cluster.agent.references import ConfigError, References

log = logging.getLogger(__name__)

Files = dict[str, tuple[bytes, int]]  # from a path to its contents and mode

DEFAULT_SHM = "..shm"  # no volume can have this name

_MNT_DETACH = 2
_libc = ctypes.CDLL(None, use_errno=True)


class Volumes:
    def __init__(self, references: References, folder: Path) -> None:
        self._references = references
        self._folder = folder
        shm: Object = {"name": DEFAULT_SHM, "emptyDir": {"medium": "Memory", "sizeLimit": "64Mi"}}
        self._specs = {volume["name"]: volume for volume in [*references.pod["spec"].get("volumes", []), shm]}
        self._on_node: dict[str, Path] = {}  # hostPath volumes and claims, which outlive the pod
        self._written: dict[str, Files] = {}
        self._tokens: dict[str, tuple[bytes, float]] = {}
        self._stale = asyncio.Event()

    def path(self, name: str) -> Path:
        return self._on_node.get(name, self._folder / name)

    def outlives_pod(self, name: str) -> bool:
        return name in self._on_node

    def is_writable(self, name: str) -> bool:
        volume = self._specs[name]
        if self.outlives_pod(name):
            return not volume.get("persistentVolumeClaim", {}).get("readOnly")
        return "emptyDir" in volume

    def mark_stale(self) -> None:
        self._stale.set()

    async def sync(self) -> None:
        for name, volume in self._specs.items():
            try:
                if "hostPath" not in volume and "persistentVolumeClaim" not in volume:
                    await self._fill(name, volume)
                elif name not in self._on_node:
                    self._on_node[name] = await self._find_on_node(volume)
            except (ConfigError, ApiError) as error:
                raise ConfigError(f'MountVolume.SetUp failed for volume "{name}": {error}') from None

    async def keep_fresh(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), 60)  # tokens age without any event
            self._stale.clear()
            try:
                await self.sync()
            except ConfigError as error:
                log.warning("A volume keeps its old contents: %s", error)
            await asyncio.sleep(0.5)  # so that a burst of changes costs one pass

    def unmount(self) -> None:
        for name in self._specs.keys() - self._on_node.keys():
            if self.path(name).is_mount():
                _libc.umount2(bytes(self.path(name)), _MNT_DETACH)

    async def _fill(self, name: str, volume: Object) -> None:
        folder = self.path(name)
        if not folder.exists():
            folder.mkdir(parents=True)
            if volume.get("emptyDir", {}).get("medium"):
                _mount_memory(folder, volume["emptyDir"].get("sizeLimit"))
        if "emptyDir" not in volume and (files := await self._files(volume)) != self._written.get(name):
            _publish(folder, files)
            self._written[name] = files

    async def _find_on_node(self, volume: Object) -> Path:
        if claim := volume.get("persistentVolumeClaim"):
            api, claims = self._references.api, self._references.path("persistentvolumeclaims")
            bound = (await api.insist("GET", f"{claims}/{claim['claimName']}"))["spec"]["volumeName"]
            volume = (await api.insist("GET", f"/api/v1/persistentvolumes/{bound}"))["spec"]
        if "hostPath" not in volume:
            raise ConfigError("The test node agent implements only PersistentVolumes with a hostPath.")
        path, kind = Path(volume["hostPath"]["path"]), volume["hostPath"].get("type")
        if kind in ("", None, "DirectoryOrCreate") and not path.exists():
            path.mkdir(parents=True)
        if (kind == "Directory" and not path.is_dir()) or (kind == "File" and not path.is_file()):
            raise ConfigError(f"hostPath type check failed: {path} is not a {kind.lower()}")
        return path

    async def _files(self, volume: Object) -> Files:
        [(kind, settings)] = [entry for entry in volume.items() if entry[0] != "name"]
        mode = settings.get("defaultMode", 0o644)
        files: Files = {}
        for source in settings["sources"] if kind == "projected" else [{kind: settings}]:
            [(source_kind, reference)] = source.items()
            files |= await self._project(source_kind, reference, mode)
        return files

    async def _project(self, kind: str, source: Object, mode: int) -> Files:
        if kind == "serviceAccountToken":
            return {source["path"]: (await self._token(source), mode)}
        if kind == "downwardAPI":
            value = self._references.downward
            return {i["path"]: (value(i).encode(), i.get("mode", mode)) for i in source.get("items", [])}
        data = await self._references.data(kind, source)
        items = source.get("items") or [{"key": key, "path": key} for key in data]
        missing = [item["key"] for item in items if item["key"] not in data]
        if missing and not source.get("optional"):
            raise ConfigError(f"references non-existent {kind} key: {missing[0]}")
        return {i["path"]: (data[i["key"]], i.get("mode", mode)) for i in items if i["key"] in data}

    async def _token(self, source: Object) -> bytes:
        token, renew_at = self._tokens.get(repr(source), (b"", 0.0))
        if time.monotonic() >= renew_at:
            pod, lifetime = self._references.pod, source.get("expirationSeconds", 3600)
            owner = {"kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
            audiences = [source["audience"]] if source.get("audience") else []
            reply = await self._references.api.insist(
                "POST",
                f"{self._references.path('serviceaccounts')}/{pod['spec']['serviceAccountName']}/token",
                {"spec": {"audiences": audiences, "expirationSeconds": lifetime, "boundObjectRef": owner}},
            )
            token = reply["status"]["token"].encode()
            self._tokens[repr(source)] = token, time.monotonic() + 0.8 * lifetime
        return token


def _mount_memory(folder: Path, size: str | None) -> None:
    options = f"size={int(parse_quantity(size))}" if size else ""
    if _libc.mount(b"tmpfs", bytes(folder), b"tmpfs", ctypes.c_ulong(0), options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))


def _publish(folder: Path, files: Files) -> None:
    """Changes all files at once: each is a link through `..data`, and one rename moves that."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, (contents, mode) in files.items():
        (version / name).parent.mkdir(parents=True, exist_ok=True)
        (version / name).write_bytes(contents)
        (version / name).chmod(mode)
    current = folder / "..data"
    previous = current.resolve() if current.exists() else None
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(current)
    for entry in version.iterdir():
        if not (folder / entry.name).is_symlink():
            (folder / entry.name).symlink_to(f"..data/{entry.name}")
    for link in folder.iterdir():
        if not link.exists():
            link.unlink()
    if previous:
        shutil.rmtree(previous)
