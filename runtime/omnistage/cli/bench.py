import json
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TextIO

import aiohttp
import click
import uvloop
from rich.console import Console
from rich.progress import Progress

from omnistage.bench import report, routes
from omnistage.bench.findings import Level, advise, summarise
from omnistage.bench.scrape import counts_since, scrape
from omnistage.bench.sweep import Refused, run_level
from omnistage.cli.arguments import require_extra

_LEAST_REQUESTS = 8


def _levels(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= int(part) <= 10_000 for part in parts):
        raise click.BadParameter("give numbers of clients from 1 to 10000, such as 1,4,16")
    return sorted(set(map(int, parts)))


def _plot_file(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path:
        require_extra("plot", "matplotlib")
        if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
            raise click.BadParameter("name a .png, .svg or .pdf in a folder that exists")
    return path


def load_options(concurrency: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The arguments of `measure`, and `json_file` and `plot`."""
    options = [
        click.option("-c", "--concurrency", default=concurrency, show_default=True, callback=_levels),
        click.option(
            "-n", "--requests", type=click.IntRange(1), default=3, show_default=True, help="For each client."
        ),
        click.option(
            "--route",
            type=click.Choice(["chat", "speech", "transcription"]),
            help="Default: the first of these that the pipeline serves for your input.",
        ),
        click.option(
            "--prompt",
            default="Tell me about the sea, in a few short sentences.",
            help="What to type, or to have read.",
        ),
        click.option("--audio", type=click.File("rb"), help="A recording to send instead."),
        click.option(
            "--speech/--no-speech", default=None, help="Ask for speech too. Default: if there is any."
        ),
        click.option("--max-tokens", type=click.IntRange(1), default=128, show_default=True),
        click.option("--api-key", envvar="OPENAI_API_KEY", show_envvar=True),
        click.option(
            "--json",
            "json_file",
            type=click.File("w", lazy=False),
            help="Write all results here; - prints them.",
        ),
        click.option(
            "--plot",
            type=click.Path(dir_okay=False, path_type=Path),
            callback=_plot_file,
            help="Draw them: a .png or .svg.",
        ),
    ]
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


@click.command()
@click.argument("url")
@load_options("1,2,4,8,16")
def bench(url: str, json_file: TextIO | None, plot: Path | None, **load: Any) -> None:
    """Load the pipeline at URL with more and more clients, and find its bottleneck."""
    levels = measure(url, **load)
    advice = advise(levels)
    console_beside(json_file).print(report.table(levels), report.in_words(advice))
    if json_file:
        print(json.dumps({"levels": levels, "advice": advice}, indent=1), file=json_file)
    if plot:
        report.plot(levels, plot)


def console_beside(json_file: TextIO | None) -> Console:
    return Console(
        stderr=json_file is not None and json_file.name == "<stdout>", markup=False, highlight=False
    )


def base_of(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def measure(
    url: str,
    concurrency: list[int],
    requests: int,
    route: str | None,
    prompt: str,
    audio: Any,
    speech: bool | None,
    max_tokens: int,
    api_key: str | None,
) -> list[Level]:
    recording = audio.read() if audio else None
    speaks = (True, False) if speech is None else (speech,)
    by_route = {
        "chat": [routes.chat(prompt, recording, max_tokens, each) for each in speaks],
        "speech": [routes.speech(prompt)] if recording is None and speech is not False else [],
        "transcription": [routes.transcription(recording)] if recording is not None and not speech else [],
    }
    if not (probes := [probe for name in by_route if route in (None, name) for probe in by_route[name]]):
        raise click.UsageError("Transcription needs --audio and gives no speech. Speech reads a --prompt.")
    try:
        return uvloop.run(_sweep(base_of(url), probes, concurrency, requests, api_key))
    except Refused as error:
        raise click.ClickException(str(error)) from None


async def _sweep(
    url: str,
    probes: list[routes.Probe],
    concurrency: list[int],
    requests: int,
    key: str | None,
) -> list[Level]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=900, connect=10),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        read_bufsize=32 << 20,
    ) as session:
        probe = await _first_served(session, url, probes)
        levels = []
        totals = {clients: max(_LEAST_REQUESTS, clients * requests) for clients in concurrency}
        with Progress(console=Console(stderr=True), transient=True) as progress:
            bar = progress.add_task("", total=sum(totals.values()))
            for clients, total in totals.items():
                progress.update(bar, description=f"{clients} at once")
                before = await scrape(url, key)
                seen = await run_level(session, url, probe, clients, total, lambda: progress.advance(bar))
                levels.append(summarise(clients, seen, *await counts_since(before, url, key)))
        return levels


async def _first_served(session: aiohttp.ClientSession, url: str, probes: list[routes.Probe]) -> routes.Probe:
    """Its first request is also the warm-up."""
    refusals = {}
    for probe in probes:
        try:
            errors = (await run_level(session, url, probe, 1, 1, lambda: None)).errors
        except Refused as refusal:
            refusals[probe.path] = f"{probe.path}: {refusal}"
            continue
        for error in errors:
            raise Refused(f"a first request to {url} failed: {error}")
        click.echo(f"Loading {probe.path}", err=True)
        return probe
    raise Refused("; ".join(refusals.values()))
