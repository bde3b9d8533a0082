"""Arguments that several commands take."""

import sys
from collections.abc import Iterable
from pathlib import Path

import click

from omnistage.extras import MissingExtra, check_extra
from omnistage.spec.faults import Fault, InvalidPipeline
from omnistage.spec.files import MAX_FILE_BYTES, read_pipelines
from omnistage.spec.pipeline import OmniPipeline

file_option = click.option(
    "-f",
    "--file",
    required=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="A YAML file with an OmniPipeline, or - for standard input.",
)


def content_of(file: Path) -> bytes:
    with click.open_file(str(file), "rb") as stream:
        content: bytes = stream.read(MAX_FILE_BYTES + 1)
    return content


def pipelines_in(file: Path, content: bytes | None = None) -> list[OmniPipeline]:
    """Exits with 1 after printing every fault."""
    try:
        return read_pipelines(content_of(file) if content is None else content)
    except InvalidPipeline as error:
        click.echo(in_lines(file, error.faults), err=True)
        sys.exit(1)


def in_lines(file: Path, faults: Iterable[Fault]) -> str:
    return "\n".join(f"{file}:{fault.line}: {fault}" for fault in faults)


def require_extra(extra: str, *modules: str) -> None:
    try:
        check_extra(extra, *modules)
    except MissingExtra as error:
        raise click.ClickException(str(error)) from None
