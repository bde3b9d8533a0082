"""Faults that a scenario asks for, carried out inside the cluster's own namespaces."""

import signal

from aiohttp import web

from e2e.cluster.agent.api import Api
from e2e.cluster.agent.pod import Pod
from e2e.cluster.agent.pods import Pods
from e2e.cluster.control_plane import ControlPlane

# On the cluster's own loopback, which no pod can reach.
FAULTS_ADDRESS = ("127.0.0.1", 10299)


async def serve_faults(api: Api, pods: Pods, control_plane: ControlPlane) -> None:
    def find(request: web.Request) -> Pod:
        namespace, name = request.query["namespace"], request.query["pod"]
        if (pod := pods.find(namespace, name)) is None:
            raise web.HTTPNotFound(text=f"No node runs the pod {namespace}/{name}.")
        return pod

    async def send_signal(request: web.Request) -> web.Response:
        pod, name = find(request), request.query["container"]
        sandboxes = [each.sandbox for each in pod.containers if each.sandbox and name in ("", each.name)]
        if not sandboxes:
            raise web.HTTPNotFound(text=f"The pod {pod.name} has no running container {name}".strip() + ".")
        for sandbox in sandboxes:
            sandbox.send_to_all(signal.Signals[request.query["signal"]])
        return web.Response()

    async def rewire(request: web.Request) -> web.Response:
        pod = find(request)
        if pod.network is None:
            raise web.HTTPNotFound(text=f"The pod {pod.name} has no network yet.")
        await (pod.network.partition() if request.path == "/partition" else pod.network.heal())
        return web.Response()

    async def restart_api_server(request: web.Request) -> web.Response:
        await control_plane.restart("kube-apiserver", float(request.query["down"]))
        await api.wait_for("/readyz")
        return web.Response()

    app = web.Application()
    app.router.add_post("/signal", send_signal)
    app.router.add_post("/partition", rewire)
    app.router.add_post("/heal", rewire)
    app.router.add_post("/restart-api-server", restart_api_server)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, *FAULTS_ADDRESS).start()
