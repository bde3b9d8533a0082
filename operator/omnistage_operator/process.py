"""The operator's process: kopf watches, the controller acts, and a probe says whether it still does.

Only kopf's raw event handlers are used. Its others fire on edges, keep state on the object and add a
finalizer, which would make deleting a pipeline hang while the operator is down.
"""

import asyncio
import logging
from collections.abc import Sequence
from time import monotonic, sleep
from typing import Any

import kopf
import kubernetes
from aiohttp import web

from omnistage.spec.base import PIPELINE_LABEL
from omnistage_operator.api import Api
from omnistage_operator.controller import Controller
from omnistage_operator.images import Images
from omnistage_operator.kinds import CONFIG_MAP, OWNED, PIPELINE, POD, Kind

log = logging.getLogger(__name__)

_WATCHED = (PIPELINE, *OWNED, POD)
_CRD_SECONDS = 30
_STUCK_SECONDS = 600


class CannotStart(Exception):
    pass


def run_operator(namespaces: Sequence[str], images: Images, health_port: int | None) -> None:
    """Until SIGTERM or SIGINT. With no namespaces, it serves them all."""
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # a line for every event otherwise
    try:
        api = Api()
    except kubernetes.config.ConfigException as error:
        raise CannotStart(f"no cluster to talk to ({error}); set KUBECONFIG") from None
    _wait_for_crd(api)
    asyncio.run(_serve(api, namespaces, images, health_port))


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
            raise CannotStart(cause)
        sleep(0.5)


async def _serve(api: Api, namespaces: Sequence[str], images: Images, health_port: int | None) -> None:
    controller = Controller(api, images)
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_log_in)
    for kind in _WATCHED:
        _watch(registry, kind, controller)
    probes = web.AppRunner(_probes(controller), access_log=None)
    await probes.setup()
    if health_port is not None:
        await web.TCPSite(probes, port=health_port).start()
    log.info("watching %s", ", ".join(namespaces) or "all namespaces")
    try:
        await kopf.operator(
            registry=registry,
            settings=_settings(),
            standalone=True,
            clusterwide=not namespaces,
            namespaces=namespaces,
        )
    finally:
        await controller.queue.close()
        await probes.cleanup()


def _log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
    return kopf.login_via_client(**arguments)


def _watch(registry: kopf.OperatorRegistry, kind: Kind, controller: Controller) -> None:
    async def notice(**arguments: Any) -> None:
        controller.notice(kind, dict(arguments["meta"]))

    kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)(notice)


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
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
        if kind not in (PIPELINE, CONFIG_MAP):  # users' code is in ConfigMaps with no label of ours
            settings.watching.label_selectors[kind.group, kind.version, kind.plural] = PIPELINE_LABEL
    return settings


def _probes(controller: Controller) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        if (seconds := controller.queue.longest_pass_seconds) > _STUCK_SECONDS:
            return web.Response(status=503, text=f"a pass has run for {seconds:.0f} s\n")
        return web.Response(text="ok\n")

    app = web.Application()
    app.router.add_get("/healthz", healthz)
    return app
