"""Plain functions of an engine, each run in a thread of its own."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_thread(function: Callable[[], Result]) -> asyncio.Future[Result]:
    """The thread is a daemon, so that one which never returns cannot keep the process alive."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Result] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: Any) -> None:
        if not future.done():
            setter(value)

    def run() -> None:
        outcome: tuple[Callable[[Any], Any], Any]
        try:
            outcome = future.set_result, function()
        except asyncio.CancelledError:
            outcome = future.cancel, None
        except BaseException as error:
            unfit = isinstance(error, StopIteration) or not isinstance(error, Exception)
            outcome = future.set_exception, RuntimeError(repr(error)) if unfit else error
        with suppress(RuntimeError):  # the loop has closed, and nobody waits
            loop.call_soon_threadsafe(settle, *outcome)

    threading.Thread(target=copy_context().run, args=(run,), name="engine", daemon=True).start()
    return future


def wait_from_thread(
    loop: asyncio.AbstractEventLoop, function: Callable[[], Coroutine[Any, Any, Result]]
) -> Result:
    if asyncio._get_running_loop() is loop:
        raise TypeError("an async `generate` reads its input with `async for`, not `for`")
    try:
        return asyncio.run_coroutine_threadsafe(function(), loop).result()
    except concurrent.futures.CancelledError:
        raise asyncio.CancelledError from None  # which an engine's `except Exception` lets through
