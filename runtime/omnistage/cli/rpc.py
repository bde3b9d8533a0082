import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from omnistage.client import DEFAULT_URL, Control, ControlError, Result


@click.command()
@click.argument("method", required=False)
@click.argument("arguments", nargs=-1, metavar="[NAME=VALUE]...")
@click.option(
    "-s", "--stage", "stages", multiple=True, help="Repeat it for several. Default: all that offer it."
)
@click.option("--url", default=DEFAULT_URL, envvar="OMNISTAGE_URL", show_default=True, help="The gateway's.")
@click.option("--timeout", type=click.FloatRange(0, 3600, min_open=True), default=600, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def rpc(
    method: str | None,
    arguments: Sequence[str],
    stages: Sequence[str],
    url: str,
    timeout: float,
    as_json: bool,
) -> None:
    """Call a method at every replica of running stages.

    With no METHOD, list the replicas and their methods. A VALUE is JSON, or else a string. The token is
    $OMNISTAGE_CONTROL_TOKEN, or that of `omnistage up` at the URL. Exits with 1 if any replica failed.

    \b
      omnistage rpc sleep level=1 --stage think
      omnistage rpc update_weights path=/checkpoints/step-200 --stage think
    """
    parsed = _parse(arguments)
    try:
        control = Control(url)
        if method is None:
            _list(control.stages(), stages, as_json)
        else:
            _show(control.call(method, parsed, stages=stages or None, timeout=timeout), as_json)
    except ControlError as error:
        if error.results:
            _show(error.results, as_json)
        raise click.ClickException(str(error)) from None


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not (name and equals) or name in parsed:
            raise click.UsageError(f"{argument!r}: give each argument once, as NAME=VALUE")
        try:
            parsed[name] = json.loads(value, parse_constant=str)
        except ValueError as error:
            if value.startswith(("[", "{", '"')):
                raise click.UsageError(f"{name} is not valid JSON: {error}") from None
            parsed[name] = value
    return parsed


def _show(results: Sequence[Result], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps([asdict(result) for result in results], indent=2))
        return
    rows = []
    for each in results:
        text = "ok" if each.result is None else json.dumps(each.result)
        rows.append(
            (each.stage, each.replica or "-", text if each.error is None else f"FAILED: {each.error}")
        )
    _table(rows)


def _list(found: dict[str, list[dict[str, Any]]], stages: Sequence[str], as_json: bool) -> None:
    for name in set(stages) - found.keys():
        raise click.UsageError(f"unknown stage {name!r}; there are {', '.join(found)}")
    found = {name: found[name] for name in stages or found}
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    rows = [("STAGE", "REPLICA", "STATE", "WEIGHTS", "METHODS")]
    for stage, replicas in found.items():
        for each in replicas:
            state = each["state"] + (f" ({each['trouble']})" if each["trouble"] else "")
            weights = json.dumps(each["weights"]["arguments"]) if each["weights"] else "as started"
            rows.append((stage, each["replica"], state, weights, ", ".join(each["methods"]) or "-"))
        if not replicas:
            rows.append((stage, "-", "no ready replica", "-", "-"))
    _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
