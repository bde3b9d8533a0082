"""`omnistage up` as a subprocess, for tests and benchmarks."""

import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import openai


def wait_for(condition: Callable[[], Any], timeout: float = 60, what: Callable[[], str] | None = None) -> Any:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if what else condition}"
        time.sleep(0.02)
    return result


def is_healthy(url: str) -> bool:
    """For another project's server, which announces nothing."""
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        time.sleep(1)
        return False


class Running:
    url: str
    client: openai.OpenAI

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.lines: list[str] = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def log(self) -> str:
        return "".join(self.lines)

    def pids(self) -> dict[str, int]:
        """The latest process of each replica that got ready, by its name."""
        return {name: int(pid) for name, pid in re.findall(r"^(\S+): ready \(pid (\d+)\)", self.log, re.M)}

    def wait_until_ready(self) -> None:
        wait_for(lambda: httpx.get(f"{self.url}/readyz").status_code == 200, 300, lambda: self.log)

    def async_client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self.lines.append(line)


@contextmanager
def up(
    path: Path | str,
    timeout: float = 120,
    env: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
    meanwhile: Callable[[Running], None] = lambda running: None,
) -> Iterator[Running]:
    command = [sys.executable, "-m", "omnistage", "up", "-f", str(path), "--port", "0", *flags]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env)
    running = Running(process)

    def announced() -> re.Match[str] | None:
        assert process.poll() is None, f"omnistage up exited:\n{running.log}"
        return re.search(r"^Ready: .* at (\S+)/v1$", running.log, re.M)

    try:
        meanwhile(running)
        running.url = wait_for(announced, timeout, lambda: f"omnistage up:\n{running.log}")[1]
        with openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0) as running.client:
            yield running
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()
            print(running.log[-20_000:], file=sys.stderr)
