"""Replicas that start together share one Hugging Face cache. Each file is downloaded by one of them."""

import fcntl
import os
import tempfile
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLease
from huggingface_hub.utils import _fixes

LEASE_SECONDS = 30.0
"""How long the others wait for a replica that died while it downloaded."""


def share_safely() -> None:
    """Call before any download. Left alone, the hub's client fails on some NFS and Lustre mounts."""
    _fixes.FileLock = _lock_for  # type: ignore[attr-defined, assignment]


def _lock_for(path: str | os.PathLike[str], **options: Any) -> BaseFileLock:
    if _flock_works(os.path.dirname(path)):
        return FileLock(path, **options)
    # Should a stalled holder lose its lease, no harm is done: each writes a file of its own and renames it.
    return SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, **options)


def _flock_works(folder: str) -> bool:
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
