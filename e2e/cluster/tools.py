"""The programs that the test cluster runs, installed from conda-forge on first use."""

import asyncio
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools"

_SERVER = ("kubernetes-server", "1.34.3")
_PACKAGES = {
    "bwrap": ("bubblewrap", "0.11.1"),
    "etcd": ("etcd", "3.4.16"),
    "helm": ("kubernetes-helm", "4.2.0"),
    "kube-apiserver": _SERVER,
    "kube-controller-manager": _SERVER,
    "kube-scheduler": _SERVER,
    "kubectl": ("kubernetes-client", "1.34.3"),
}
_SYSTEM_PACKAGES = {"ip": "iproute2", "nsenter": "util-linux", "unshare": "util-linux"}


def tool(name: str) -> Path:
    """Returns the program's path, and installs its package first if need be."""
    if name in _SYSTEM_PACKAGES:
        return _from_system(name)
    package, version = _PACKAGES[name]
    prefix = TOOLS / f"{package}-{version}"
    complete = prefix / ".complete"
    if not complete.exists():
        TOOLS.mkdir(exist_ok=True)
        with (TOOLS / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                # In a thread, since the caller may be a test that is already running an event loop.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(asyncio.run, _install(f"{package}=={version}", prefix)).result()
                complete.touch()
    return prefix / "bin" / name


def install_all() -> None:
    for name in (*_SYSTEM_PACKAGES, *_PACKAGES):
        tool(name)


def _from_system(name: str) -> Path:
    found = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if found is None:
        raise FileNotFoundError(
            f"The test cluster needs `{name}`. Install your system's {_SYSTEM_PACKAGES[name]} package."
        )
    return Path(found)


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    async with asyncio.timeout(600):
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=TOOLS / "cache" / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=TOOLS / "cache" / "packages", show_progress=False)


if __name__ == "__main__":
    install_all()
