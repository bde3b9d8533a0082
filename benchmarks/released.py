"""The released commit's runtime, taken from git."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from benchmarks.direct import ROOT

RELEASED = "76f2045"


@contextmanager
def environment_of(commit: str) -> Iterator[dict[str, str]]:
    """In which `omnistage` is that commit's."""
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "runtime"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield os.environ | {"PYTHONPATH": f"{folder}/runtime"}
