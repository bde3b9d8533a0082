"""`omnistage up --reload`: finds the processes that an edit outdates."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from time import time_ns
from weakref import WeakKeyDictionary

from omnistage.child import Child
from omnistage.local.gpus import VISIBLE
from omnistage.local.layout import Layout
from omnistage.local.supervisor import Supervisor
from omnistage.local.view import View
from omnistage.spec.pipeline import OmniPipeline

_LOOK_SECONDS = 0.15


class Reloader:
    def __init__(
        self, file: Path, read: Callable[[], OmniPipeline], layout: Layout, supervisor: Supervisor, view: View
    ) -> None:
        """`read` raises ValueError."""
        self._file, self._read, self._layout, self._supervisor, self._view = (
            file,
            read,
            layout,
            supervisor,
            view,
        )
        self._first_at = time_ns()
        self._started_at: WeakKeyDictionary[Child, int] = WeakKeyDictionary()

    async def run(self) -> None:
        tried_at, has_failed = self._first_at, False
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            children = self._supervisor.children
            files: list[Path | str] = [self._file, *(file for child in children for file in _files_of(child))]
            if has_failed or any(map(self._supervisor.has_given_up, children)):
                files += self._layout.code.glob("*.py")  # what it would import is not known
            # An editor may save in several steps.
            if tried_at < _last_change(files) < time_ns() - _LOOK_SECONDS * 1e9:
                tried_at = time_ns()
                has_failed = not await self._reload(tried_at)

    async def _reload(self, now: int) -> bool:
        try:
            wanted, notes = self._layout.children_of(pipeline := self._read())
        except (OSError, ValueError) as error:
            self._view.say(f"{error}\nThe edit is not applied.")
            return False
        running = {child.name: child for child in self._supervisor.children}
        children = [
            old if (old := running.get(new.name)) and self._serves_as(old, new) else new for new in wanted
        ]
        self._started_at |= {child: now for child in children if child not in running.values()}
        if children == list(running.values()):
            return True
        for note in notes:
            self._view.say(note)
        leaving = [child for child in running.values() if child not in children]
        on_gpus = [child for child in leaving if (child.environment or {}).get(VISIBLE)]
        return await self._supervisor.change_to(pipeline, children, making_room=on_gpus)

    def _serves_as(self, old: Child, new: Child) -> bool:
        is_same = (old.arguments, old.environment) == (new.arguments, new.environment)
        is_edited = _last_change(_files_of(old)) > self._started_at.get(old, self._first_at)
        return is_same and not is_edited and not self._supervisor.has_given_up(old)


def _files_of(child: Child) -> list[str]:
    return list(child.status.get("files", ()))


def _last_change(files: Iterable[Path | str]) -> int:
    """By ctime, since a file that is moved into place keeps its older mtime."""
    last = 0
    for file in files:
        with suppress(OSError):
            last = max(last, os.stat(file).st_ctime_ns)
    return last
