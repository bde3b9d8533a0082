"""The one route of the kubelet's API that the agent has: what `kubectl logs` reads."""

import asyncio
import ssl

from aiohttp import web

from e2e.cluster import network
from e2e.cluster.agent.nodes import KUBELET_PORT
from e2e.cluster.agent.pods import Pods

_OPTIONS = {"follow", "previous", "tailLines", "stream"}


async def serve_logs(pods: Pods, context: ssl.SSLContext) -> None:
    async def logs(request: web.Request) -> web.StreamResponse:
        if unknown := set(request.query) - _OPTIONS:
            raise web.HTTPBadRequest(text=f"The test node agent does not implement {', '.join(unknown)}.")
        pod = pods.find(request.match_info["namespace"], request.match_info["pod"])
        containers = {c.name: c for c in (*pod.init_containers, *pod.containers)} if pod else {}
        name = request.match_info["container"]
        if (container := containers.get(name)) is None or not container.runs:
            raise web.HTTPBadRequest(text=f'container "{name}" is waiting to start')
        run = container.runs - 1
        # During a back-off the latest run is also the previous one.
        if request.query.get("previous") == "true" and "waiting" not in container.status["state"]:
            run -= 1
        if run < 0:
            raise web.HTTPBadRequest(text=f'previous terminated container "{name}" not found')

        response = web.StreamResponse()
        with container.log(run).open("rb") as file:
            lines = file.readlines()
            skip = max(0, len(lines) - int(request.query.get("tailLines", len(lines))))
            await response.prepare(request)
            await response.write(b"".join(lines[skip:]))
            while request.query.get("follow") == "true" and container.sandbox and run == container.runs - 1:
                await asyncio.sleep(0.2)
                await response.write(file.read())
        return response

    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", logs)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, str(network.HOST), KUBELET_PORT, ssl_context=context).start()
