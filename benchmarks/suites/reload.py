"""`omnistage up --reload`: from saving a stage's file to its new answer."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import httpx

from benchmarks.direct import ROOT
from benchmarks.figures import Figure
from tests.running import up, wait_for


def _seconds(url: str, code: Path, mark: str) -> float:
    start, body = monotonic(), {"messages": [{"role": "user", "content": "hi"}]}
    code.write_text((ROOT / "examples/shout.py").read_text().replace("self.suffix)", f"{mark!r})"))
    wait_for(lambda: mark in httpx.post(f"{url}/v1/chat/completions", json=body).text)
    return monotonic() - start


def measure(rounds: int) -> Iterator[Figure]:
    with TemporaryDirectory() as folder:
        file, code = (
            Path(shutil.copy(ROOT / "examples" / name, folder)) for name in ("shout.yaml", "shout.py")
        )
        with up(file, flags=["--reload"]) as running:
            seconds = [_seconds(running.url, code, f"edit {number}") for number in range(rounds)]
    yield Figure("From saving a stage to its new answer, a limit", "s", seconds, [3] * rounds, at_most=1)
