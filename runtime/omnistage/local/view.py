"""What `omnistage up` shows: a live table on a terminal, and a line for each change elsewhere."""

from collections.abc import Sequence
from time import monotonic

from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from omnistage.child import Child


class View:
    def __init__(self, children: Sequence[Child], verbose: bool) -> None:
        self.children, self._verbose = children, verbose
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._spinner = Spinner("dots", style="yellow")
        self._live: Live | None = None
        self._shown: dict[str, str] = {}

    def say(self, message: str) -> None:
        self._console.print(message)

    def log(self, child: Child, line: str) -> None:
        """On a terminal, the table stands in for the many lines of a model that loads."""
        if not self._console.is_terminal:
            print(f"{child.name} | {line}", flush=True)  # rich takes 200 microseconds for a line
        elif self._verbose or not self._live or child.status["state"] in ("ready", "draining"):
            self._console.print(Text.assemble((f"{child.name} | ", "dim"), Text.from_ansi(line)))

    def show_tail(self, child: Child) -> None:
        if self._console.is_terminal and not self._verbose:
            for line in child.tail:
                self._console.print(Text.assemble((f"{child.name} | ", "dim"), Text.from_ansi(line)))

    def refresh(self) -> None:
        if not self._console.is_terminal:
            for child in self.children:
                line = (
                    f"{child.name}: {child.status.get('activity') or child.status['state']} (pid {child.pid})"
                )
                if self._shown.get(child.name) != line and child.pid:
                    self._shown[child.name] = line
                    self.say(line)
        elif all(child.status["state"] == "ready" for child in self.children):
            self.close()
        elif not self._live:
            self._live = Live(console=self._console, get_renderable=self._table, refresh_per_second=6)
            self._live.start()

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _table(self) -> Table:
        table = Table(box=None, show_header=False)
        for _ in range(4):
            table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, overflow="ellipsis", max_width=max(20, self._console.width - 45))
        for child in self.children:
            state = child.status["state"]
            ready = state == "ready"
            mark: RenderableType = Text("✓", "green") if ready else self._spinner
            doing = "" if ready else child.status.get("activity") or (child.tail[-1] if child.tail else "")
            waited = "" if ready else f"{monotonic() - child.since:.0f} s"
            table.add_row(mark, Text(child.name, "bold"), state, waited, Text.from_ansi(doing, style="dim"))
        return table
