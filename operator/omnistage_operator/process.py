"""The operator's process: kopf watches, the controller acts, and a probe says whether it still does.

Only kopf's raw event handlers are used. Its others fire on edges, keep state on the object and add a
finalizer, which would make deleting a pipeline hang while the operator is down.
"""

import asyncio
import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from time import monotonic, sleep
from typing import Any

import aiohttp
import kopf
import kubernetes
from aiohttp import web

from omnistage.spec.base import PIPELINE_LABEL
from omnistage_operator.client.api import Api
from omnistage_operator.client.kinds import CONFIG_MAP, LIMIT_RANGE, OPTIONAL, OWNED, PIPELINE, POD, Kind
from omnistage_operator.client.leader import Election
from omnistage_operator.client.work_queue import Key
from omnistage_operator.controller import Controller
from omnistage_operator.images import Images
from omnistage_operator.installation import OPENSHIFT_GROUP, Installation, Provider
from omnistage_operator.scaling.certificate import Identity
from omnistage_operator.scaling.external_api import ExternalMetrics
from omnistage_operator.scaling.monitor import ANSWER_SECONDS, Monitor
from omnistage_operator.scaling.pages import LoadPages
from omnistage_operator.scaling.provider import Offer, Providers

log = logging.getLogger(__name__)

# A watch cannot begin late or outlive its kind, as KEDA may. The HPA that KEDA makes is watched instead.
_WATCHED = (PIPELINE, *(kind for kind in OWNED if kind not in OPTIONAL), POD, LIMIT_RANGE)
_CRD_SECONDS = 30
_STUCK_SECONDS = 600
_LEASE_TIMEOUTS = (2, 4)


class CannotRun(Exception):
    pass


@dataclass(frozen=True)
class Options:
    namespaces: Sequence[str]
    """With none, it serves them all."""
    images: Images
    installation: Installation
    provider: Provider | None
    """With none: KEDA if it is there, and else ours."""
    http_port: int | None
    metrics_api: tuple[int, str] | None
    """The port for the external metrics API, and the ClusterRole with which its APIService goes."""
    pod: str | None
    """Its own, if it is to lead only while it holds the Lease that has its Service's name."""


def run_operator(options: Options) -> None:
    """Until SIGTERM or SIGINT."""
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # a line for every event otherwise
    try:
        api = Api()
    except kubernetes.config.ConfigException as error:
        raise CannotRun(f"no cluster to talk to ({error}); set KUBECONFIG") from None
    _wait_for_crd(api)
    asyncio.run(_serve(api, options))


def _wait_for_crd(api: Api) -> None:
    """kopf looks the kinds up once, and the chart installs the CRD and this pod at the same moment."""
    deadline = monotonic() + _CRD_SECONDS
    while True:
        try:
            if api.serves(PIPELINE):
                return
            cause = "the cluster has no OmniPipeline CRD; install the chart, or run `kubectl apply -f crds/`"
        except Exception as error:
            cause = f"the API server does not answer: {error}"
        if monotonic() > deadline:
            raise CannotRun(cause)
        sleep(0.5)


async def _serve(api: Api, options: Options) -> None:
    monitors: dict[Key, Monitor] = {}
    won, lost, stop = asyncio.Event(), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):  # kopf has its own, once it runs
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    installation = replace(options.installation, is_openshift=OPENSHIFT_GROUP in api.groups())
    async with AsyncExitStack() as stack:
        if options.pod:
            election = Election(
                Api(retries=0, timeouts=_LEASE_TIMEOUTS),
                installation.namespace,
                installation.service,
                options.pod,
            )
            api.before_write = election.check
            stack.enter_context(_standing(election, won, lost, stop))
        else:
            won.set()
        offer = None
        if options.metrics_api:
            port, owner = options.metrics_api
            identity = Identity(f"{installation.service}.{installation.namespace}.svc")
            offer = Offer(ExternalMetrics(monitors, identity, port), owner)
            stack.push_async_callback(offer.server.close)
        providers = Providers(api, options.provider, installation, options.namespaces, offer)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=ANSWER_SECONDS),
            auto_decompress=False,
        )
        await stack.enter_async_context(session)
        controller = Controller(api, options.images, providers, monitors, session)
        stack.push_async_callback(controller.close)
        pages = web.AppRunner(_pages(controller, monitors, won), access_log=None)
        await pages.setup()
        stack.push_async_callback(pages.cleanup)
        if options.http_port is not None:
            await web.TCPSite(pages, port=options.http_port).start()

        await _either(won, stop)
        if not stop.is_set():
            await providers.choose()  # before the first pass, which would otherwise swap every autoscaler
            stack.callback(asyncio.create_task(providers.run(controller.notice_all)).cancel)
            await _follow_events(controller, options.namespaces, stop)
    if lost.is_set():
        raise CannotRun("another replica has taken over; this one stands by after its restart")


@contextmanager
def _standing(election: Election, won: asyncio.Event, *lost: asyncio.Event) -> Iterator[None]:
    soon = asyncio.get_running_loop().call_soon_threadsafe
    calls = (lambda: soon(won.set), lambda: [soon(event.set) for event in lost])
    thread = threading.Thread(target=election.run, args=calls, name="election")
    thread.start()
    try:
        yield
    finally:
        election.leave()
        thread.join()


async def _either(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for wait in waits:
        wait.cancel()


async def _follow_events(controller: Controller, namespaces: Sequence[str], stop: asyncio.Event) -> None:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_log_in)
    for kind in _WATCHED:
        _watch(registry, kind, controller)

    async def finish(**_: Any) -> None:
        """Or kopf waits 5 s for the tasks that are left, while the standby waits for the Lease."""
        stop.set()
        await controller.close()

    kopf.on.cleanup(registry=registry)(finish)
    log.info("watching %s", ", ".join(namespaces) or "all namespaces")
    await kopf.operator(
        registry=registry,
        settings=_settings(),
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        stop_flag=stop,
    )


def _log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
    return kopf.login_via_client(**arguments)


def _watch(registry: kopf.OperatorRegistry, kind: Kind, controller: Controller) -> None:
    async def notice(**arguments: Any) -> None:
        controller.notice(kind, arguments["event"]["object"], arguments["type"] == "DELETED")

    kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)(notice)


class _NoDiffBase(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy the object of each event twice, to compare it for handlers that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # it would need the right to watch CRDs and namespaces
    # Without time-outs, a watch whose connection was dropped on the way is silent for ever.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 200
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = (0.5, 1, 2, 2, 2, 5, 5, 5, 10)
    settings.process.ultimate_exiting_timeout = 20
    for kind in _WATCHED:
        if kind not in (
            PIPELINE,
            LIMIT_RANGE,
            CONFIG_MAP,
        ):  # users' code is in ConfigMaps with no label of ours
            settings.watching.label_selectors[kind.group, kind.version, kind.plural] = PIPELINE_LABEL
    return settings


def _pages(controller: Controller, monitors: dict[Key, Monitor], won: asyncio.Event) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        if (seconds := controller.queue.longest_pass_seconds) > _STUCK_SECONDS:
            return web.Response(status=503, text=f"a pass has run for {seconds:.0f} s\n")
        return web.Response(text="ok\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), *LoadPages(monitors, won.is_set).routes])
    return app
