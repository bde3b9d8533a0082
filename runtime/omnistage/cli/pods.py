"""The commands that pods run, and that `omnistage up` starts."""

import asyncio
import logging
import os
import resource
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import click
import uvloop

from omnistage.extras import MissingExtra
from omnistage.lifetime import Lifetime
from omnistage.spec.base import GATEWAY
from omnistage.spec.configs import (
    GROUP_PORT,
    GROUP_VARIABLE,
    GRPC_PORT,
    HTTP_PORT,
    LEADER_FILE_VARIABLE,
    NODE_RANK_VARIABLE,
    PUBLIC_PORT,
    SECRET_VARIABLE,
    STREAM_PORT,
    GatewayConfig,
    WorkerConfig,
)
from omnistage.spec.exits import Fatal, GroupBroken, ImageTooOld
from omnistage.telemetry.logs import configure_logging
from omnistage.telemetry.tracing import flush_traces, start_tracing
from omnistage.transport.addresses import join_address
from omnistage.transport.credentials import Credentials

logger = logging.getLogger("omnistage")
config_option = click.option(
    "--config",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The JSON that the operator wrote for this pod.",
)
host_option = click.option("--host", help="The address to listen on. Default: all, of both IP versions.")
supervisor_option = click.option("--supervisor", type=int, hidden=True)


@click.command()
@config_option
@click.option("--code", type=click.Path(path_type=Path), help="A folder to import a `python` stage from.")
@click.option("--selector", help="For a conductor or a caller: the labels of its stages' EndpointSlices.")
@host_option
@click.option("--port", default=HTTP_PORT, show_default=True, help="For probes.")
@click.option("--stream-port", default=STREAM_PORT, show_default=True, help="For gateways and other stages.")
@click.option("--group", envvar=GROUP_VARIABLE, default="", help="With `nodes`: a name for this replica.")
@click.option("--node-rank", envvar=NODE_RANK_VARIABLE, default=0, help="With `nodes`: 0 for the leader.")
@click.option("--group-port", default=GROUP_PORT, show_default=True, help="For a leader's followers.")
@click.option(
    "--leader-file",
    envvar=LEADER_FILE_VARIABLE,
    type=click.Path(path_type=Path),
    help="For a follower: it holds the leader's host:port.",
)
@supervisor_option
def worker(
    config: Path,
    code: Path | None,
    selector: str | None,
    host: str | None,
    port: int,
    stream_port: int,
    group: str,
    node_rank: int,
    group_port: int,
    leader_file: Path | None,
    supervisor: int | None,
) -> None:
    """Run one replica of a stage, or one node of it."""
    from omnistage.worker.follower import Follower
    from omnistage.worker.group import GroupFollower, GroupLeader
    from omnistage.worker.process import Worker

    content = config.read_bytes()

    async def main(lifetime: Lifetime) -> None:
        settings = WorkerConfig.from_json(content)
        if settings.stage.places_work and selector is None and supervisor is None:
            raise ValueError(
                "a conductor or a caller needs --selector; outside a cluster, use `omnistage up`"
            )
        start_tracing(settings.pipeline, settings.stage.name)
        credentials, address, nodes = _credentials(settings), host or _any_host(), settings.stage.nodes
        token = credentials.group_token(group)
        if nodes == 1:
            await Worker(settings, code, credentials, selector).run(lifetime, address, port, stream_port)
        elif not node_rank:
            leader = GroupLeader(nodes, token, address, group_port, lifetime)
            process = Worker(settings, code, credentials, selector, leader)
            await leader.while_whole(process.run(lifetime, address, port, stream_port))
        elif leader_file:
            follower = GroupFollower(nodes, node_rank, token, leader_file)
            await Follower(settings, code, follower).run(lifetime, address, port)
        else:
            raise ValueError("a follower needs --leader-file; outside a cluster, use `omnistage up`")

    _run(main, supervisor)


@click.command()
@config_option
@click.option("--selector", help="The labels of the EndpointSlices that list this pipeline's workers.")
@host_option
@click.option("--port", default=HTTP_PORT, show_default=True)
@click.option(
    "--public-port", default=PUBLIC_PORT, show_default=True, help="For the API and the playground alone."
)
@click.option("--socket", "descriptor", type=int, hidden=True)
@supervisor_option
def gateway(
    config: Path,
    selector: str | None,
    host: str | None,
    port: int,
    public_port: int,
    descriptor: int | None,
    supervisor: int | None,
) -> None:
    """Serve OpenAI's API for a pipeline."""
    from omnistage.gateway.server.process import Gateway

    if selector is None and supervisor is None:
        raise click.UsageError("Missing option '--selector'. Outside a cluster, use `omnistage up`.")
    if host:
        os.environ.setdefault("OMNISTAGE_GRPC_ADDRESS", join_address(host, GRPC_PORT))
    content = config.read_bytes()

    async def main(lifetime: Lifetime) -> None:
        settings = GatewayConfig.from_json(content)
        start_tracing(settings.pipeline, GATEWAY)
        process = Gateway(settings, _credentials(settings), selector)
        if descriptor is None:
            await process.run(lifetime, *(_listen(host or _any_host(), each) for each in (port, public_port)))
        else:
            await process.run(lifetime, socket.socket(fileno=descriptor), None)

    _run(main, supervisor)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=host == "::")


def _any_host() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def _credentials(config: WorkerConfig | GatewayConfig) -> Credentials:
    if not (secret := os.environ.get(SECRET_VARIABLE, "")):
        logger.warning("%s is not set: whoever can reach a stage can use it", SECRET_VARIABLE)
    return Credentials(config.pipeline, secret.encode(), config.encryption)


def _run(main: Callable[[Lifetime], Coroutine[Any, Any, None]], supervisor: int | None) -> NoReturn:
    """The cause of a failure is the last line, which is what a pod's status and `omnistage up` show."""
    configure_logging()
    with suppress(ValueError, OSError):  # a link takes a dozen descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def live() -> None:
        lifetime = Lifetime(supervisor)
        try:
            await main(lifetime)
        finally:
            flush_traces()
            lifetime.end_if_orphaned()

    status = 0
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        living = loop.create_task(live())
        while not living.done():
            # asyncio stops the loop for a `sys.exit` in any task. Whoever awaits that task gets it too.
            with suppress(SystemExit):
                loop.run_until_complete(living)
        living.result()
    except BaseException as error:
        status = error.exit_code if isinstance(error, Fatal) else 1
        if not isinstance(error, MissingExtra | ImageTooOld | GroupBroken):
            traceback.print_exception(error)
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # a thread that an engine left running must not keep the process alive
