"""Control a running pipeline from Python, as a training loop does."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from omnistage.spec.configs import CONTROL_TOKEN_VARIABLE, HTTP_PORT

DEFAULT_URL = f"http://127.0.0.1:{HTTP_PORT}"
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_SLACK_SECONDS = 30
"""The gateway answers at the call's own time-out, with what each replica had done by then."""

Stages = str | Sequence[str] | None


@dataclass(frozen=True)
class Result:
    stage: str
    replica: str | None
    """Its address. None if no replica of the stage could be asked."""
    result: Any = None
    error: str | None = None


class ControlError(Exception):
    def __init__(self, message: str, results: Sequence[Result] = ()) -> None:
        super().__init__(message)
        self.results = list(results)
        """Of all replicas, also those that succeeded. Empty if the call was refused or got no answer."""


def token_file(port: int) -> Path:
    """Where `omnistage up` keeps the token of the pipeline that it serves on this port."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "omnistage" / f"control-token-{port}"


class Control:
    """Every call raises `ControlError` unless it succeeded at every replica."""

    def __init__(self, url: str = DEFAULT_URL, token: str | None = None) -> None:
        """The token defaults to $OMNISTAGE_CONTROL_TOKEN, then to that of `omnistage up` at this URL."""
        self._url = url.rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self._url)
            port = parts.port or 80
        except ValueError as error:
            raise ControlError(f"{url!r} is no URL: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ControlError(f"{url!r} is no gateway's URL, such as {DEFAULT_URL}")
        local = parts.hostname in _LOOPBACK
        token = token or os.environ.get(CONTROL_TOKEN_VARIABLE)
        if not token and local and token_file(port).is_file():
            token = token_file(port).read_text()
        if not token:
            raise ControlError(
                f"no control token: set {CONTROL_TOKEN_VARIABLE} to the key `control-token` of the Secret "
                f"PIPELINE-secrets, or start `omnistage up` on port {port}"
            )
        self._token = token.strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise ControlError("a control token is one line of ASCII")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))

    def stages(self) -> dict[str, list[dict[str, Any]]]:
        """Each stage's replicas, with their `state`, `methods` and `weights`."""
        found: dict[str, list[dict[str, Any]]] = self._send("stages", None, 0)["stages"]
        return found

    def call(
        self,
        method: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        stages: Stages = None,
        timeout: float = 60,
    ) -> list[Result]:
        """With no `stages`, it goes to all that offer the method."""
        names = None if stages is None else [stages] if isinstance(stages, str) else list(stages)
        body = {"method": method, "arguments": dict(arguments or {}), "stages": names, "timeout": timeout}
        return _results(self._send("rpc", body, timeout))

    def collective_rpc(
        self,
        method: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        stages: Stages = None,
        timeout: float = 60,
    ) -> list[Result]:
        """Runs in each of vLLM's workers. A replica's `result` has an item for each rank."""
        arguments = {"method": method, "args": list(args), "kwargs": dict(kwargs or {})}
        return self.call("collective_rpc", arguments, stages=stages, timeout=timeout)

    def sleep(self, level: int | None = None, *, stages: Stages = None, timeout: float = 600) -> list[Result]:
        return self.call("sleep", {} if level is None else {"level": level}, stages=stages, timeout=timeout)

    def wake(self, *, stages: Stages = None, timeout: float = 600) -> list[Result]:
        return self.call("wake", stages=stages, timeout=timeout)

    def update_weights(
        self, path: str | os.PathLike[str], *, stages: Stages = None, timeout: float = 600
    ) -> list[Result]:
        """`path` is as the stage's pods see it. Once this returns, every new request gets these weights."""
        return self.call("update_weights", {"path": os.fspath(path)}, stages=stages, timeout=timeout)

    def _send(self, route: str, body: Mapping[str, Any] | None, seconds: float) -> dict[str, Any]:
        try:
            content = None if body is None else json.dumps(body, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise ControlError(f"a call takes JSON values only: {error}") from None
        request = urllib.request.Request(
            f"{self._url}/control/{route}", content, {"Content-Type": "application/json"}
        )
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            try:
                response = self._opener.open(request, timeout=min(max(seconds, 0), 3600) + _SLACK_SECONDS)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                status, text = response.status, response.read()
        except (OSError, HTTPException) as error:
            raise ControlError(f"no answer from {self._url}: {getattr(error, 'reason', error)}") from None
        try:
            answer: dict[str, Any] = json.loads(text)
            if status != 200:
                raise ControlError(answer["error"]["message"], _results(answer))
            answer["stages" if body is None else "results"]
        except (ValueError, KeyError, TypeError):
            raise ControlError(f"{self._url} answered {status}, and not as a gateway does") from None
        return answer


def _results(answer: Mapping[str, Any]) -> list[Result]:
    return [
        Result(r["stage"], r["replica"], r.get("result"), r.get("error")) for r in answer.get("results", ())
    ]
