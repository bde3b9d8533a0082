"""Control calls on the methods that an engine offers with `@rpc`."""

import asyncio
import inspect
from functools import partial

from msgspec import json

from omnistage.control import Call, Reply
from omnistage.engine import Engine
from omnistage.worker.threads import in_thread


def offered_methods(engine: Engine) -> list[str]:
    members = inspect.getmembers_static(type(engine))
    return [name for name, member in members if getattr(member, "offered_for_rpc", False) is True]


async def answer(engine: Engine, call: Call) -> Reply:
    if call.method not in (offered := offered_methods(engine)):
        return Reply(
            call.id, error=f"no method {call.method!r:.80}; it offers {', '.join(offered) or 'none'}"
        )
    method = getattr(engine, call.method)
    limit = asyncio.timeout(call.seconds)
    try:
        bound = partial(method, **json.decode(call.arguments))
        async with limit:
            result = await (bound() if inspect.iscoroutinefunction(method) else in_thread(bound))
        return Reply(call.id, json.encode(result))
    except Exception as error:
        text = f"no result in {call.seconds:g} s" if limit.expired() else f"{type(error).__name__}: {error}"
        return Reply(call.id, error=text[:2000].encode(errors="replace").decode())
