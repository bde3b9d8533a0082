"""Control calls on the methods that an engine offers with `@rpc`."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import json

from omnistage.engine import Engine, RequestError
from omnistage.placement_protocol import Call, Reply
from omnistage.worker.threads import in_thread

MAX_RESULT_BYTES = 1 << 20
"""A reply shares its connection with chunks, which must not wait long behind it."""


def offered_methods(engine: Engine) -> list[str]:
    members = inspect.getmembers_static(type(engine))
    return [name for name, member in members if getattr(member, "offered_for_rpc", False) is True]


def bind(engine: Engine, call: Call) -> partial[Any]:
    """Raises `RequestError` for a call that cannot be made."""
    if call.method not in (offered := offered_methods(engine)):
        raise RequestError(f"no method {call.method!r:.80}; it offers {', '.join(offered) or 'none'}")
    method = getattr(engine, call.method)
    try:
        arguments = json.decode(call.arguments)
        inspect.signature(method).bind(**arguments)
    except (TypeError, ValueError) as error:
        raise RequestError(f"TypeError: {call.method}: {error}") from None
    return partial(method, **arguments)


async def invoke(method: Callable[[], Any]) -> Any:
    """An engine's method may be async or plain, and a plain one may hand on a coroutine."""
    try:
        result = method() if inspect.iscoroutinefunction(method) else await in_thread(method)
        return await result if inspect.isawaitable(result) else result
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(repr(error)) from error


def success(call: Call, result: Any) -> Reply:
    try:
        content = json.encode(result)
    except (TypeError, ValueError, RecursionError) as error:
        return failure(call, f"it ran, but its result is not JSON: {error}")
    if len(content) > MAX_RESULT_BYTES:
        return failure(
            call, RequestError(f"it ran, but its result is larger than {MAX_RESULT_BYTES >> 20} MiB")
        )
    return Reply(call.id, content)


def failure(call: Call, why: Exception | str) -> Reply:
    text = str(why) if isinstance(why, str | RequestError) else f"{type(why).__name__}: {why}"
    return Reply(
        call.id, error=text[:2000].encode(errors="replace").decode(), refused=isinstance(why, RequestError)
    )


async def answer(engine: Engine, call: Call) -> Reply:
    limit = asyncio.timeout(call.seconds)
    try:
        async with limit:
            return success(call, await invoke(bind(engine, call)))
    except Exception as error:
        return failure(call, f"no result in {call.seconds:g} s" if limit.expired() else error)
