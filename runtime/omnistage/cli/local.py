import asyncio
import os
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from omnistage.child import LOOPBACK
from omnistage.cli.access import check_api_keys, gateway_access
from omnistage.cli.arguments import content_of, file_option, in_lines, pipelines_in
from omnistage.local.layout import Layout
from omnistage.local.reload import Reloader
from omnistage.local.supervisor import StartFailed, Supervisor
from omnistage.local.view import View
from omnistage.spec.configs import DATA_VARIABLE, GRPC_PORT, HTTP_PORT
from omnistage.spec.faults import InvalidPipeline
from omnistage.spec.files import read_pipelines
from omnistage.spec.pipeline import OmniPipeline


@click.command()
@file_option
@click.option("--port", type=click.IntRange(0, 65535), default=HTTP_PORT, show_default=True, help="0: any.")
@click.option("--grpc-port", type=click.IntRange(0, 65535), help=f"Default: {GRPC_PORT}; any with --port 0.")
@click.option("--host", default=LOOPBACK, show_default=True, help="The gateway's. Stages stay on loopback.")
@click.option("--name", help="The pipeline to run, if the file has several.")
@click.option("--no-api-keys", is_flag=True, help="Serve anyone, although the file has apiKeysSecretRef.")
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, writable=True, resolve_path=True),
    help="A folder for uploaded voices and videos.",
)
@click.option("--reload", is_flag=True, help="Restart each stage whose code or settings you edit.")
@click.option("-v", "--verbose", is_flag=True, help="Show the stages' logs while they load.")
def up(
    file: Path,
    port: int,
    grpc_port: int | None,
    host: str,
    name: str | None,
    no_api_keys: bool,
    data_dir: str | None,
    reload: bool,
    verbose: bool,
) -> None:
    """Run a pipeline as processes on this machine."""
    if reload and not file.is_file():
        raise click.UsageError("--reload needs a file to watch.")
    if reload:  # Python would miss an edit that keeps a file's size, within the second of the last
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    if data_dir:
        os.environ[DATA_VARIABLE] = data_dir
    pipeline = _choose(pipelines_in(file), name)
    check_api_keys(pipeline, no_api_keys)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise click.ClickException(f"cannot listen: {error.strerror}. Choose another --port.") from None
    with (
        TemporaryDirectory(prefix="omnistage-") as folder,
        gateway_access(
            pipeline, listening, (port and GRPC_PORT) if grpc_port is None else grpc_port
        ) as access,
    ):
        layout = Layout(file.absolute().parent, Path(folder), listening.fileno())
        try:
            children, notes = layout.children_of(pipeline)
        except ValueError as error:
            raise click.ClickException(str(error)) from None
        view = View(children, verbose)
        for note in notes + access:
            view.say(note)
        supervisor = Supervisor(pipeline, children, listening, view)
        reloader = Reloader(file, lambda: _read_again(file, name, pipeline), layout, supervisor, view)
        try:
            asyncio.run(supervisor.run(reloader.run() if reload else None))
        except StartFailed as error:
            raise click.ClickException(str(error)) from None


def _read_again(file: Path, name: str | None, first: OmniPipeline) -> OmniPipeline:
    try:
        pipeline = _choose(read_pipelines(content_of(file)), name)
    except InvalidPipeline as error:
        raise ValueError(in_lines(file, error.faults)) from None
    except click.ClickException as error:
        raise ValueError(error.message) from None
    before, now = first.spec.gateway, pipeline.spec.gateway
    if (before.grpc, before.api_keys_secret_ref) != (now.grpc, now.api_keys_secret_ref):
        raise ValueError("To change gateway.grpc or gateway.apiKeysSecretRef, start `omnistage up` again.")
    return pipeline


def _choose(pipelines: list[OmniPipeline], name: str | None) -> OmniPipeline:
    matching = [pipeline for pipeline in pipelines if name in (None, pipeline.name)]
    if len(matching) != 1:
        raise click.ClickException(f"choose a pipeline with --name: {', '.join(p.name for p in pipelines)}")
    return matching[0]
