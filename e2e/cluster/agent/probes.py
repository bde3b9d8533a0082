"""Probes and lifecycle hooks, which share their actions."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from e2e.cluster import network
from e2e.cluster.agent.api import Object
from e2e.cluster.agent.sandbox import Sandbox


@dataclass(frozen=True)
class Prober:
    container: Object
    address: network.IpAddress
    sandbox: Sandbox

    async def verdicts(self, probe: Object, started_at: float) -> AsyncIterator[str | None]:
        """Yields None while the probe passes and the reason while it fails, once past its threshold."""
        loop = asyncio.get_running_loop()
        await asyncio.sleep(started_at + probe.get("initialDelaySeconds", 0) - loop.time())
        passes = failures = 0
        while True:
            due = loop.time() + probe["periodSeconds"]
            failure = await self.act(probe, probe["timeoutSeconds"])
            passes, failures = (0, failures + 1) if failure else (passes + 1, 0)
            if passes >= probe["successThreshold"] or failures >= probe["failureThreshold"]:
                yield failure
            await asyncio.sleep(due - loop.time())

    async def act(self, action: Object, timeout: float) -> str | None:
        """Returns why the action failed, or None."""
        try:
            async with asyncio.timeout(timeout):
                if "sleep" in action:
                    await asyncio.sleep(action["sleep"]["seconds"])
                elif "exec" in action:
                    code = await self.sandbox.execute(action["exec"]["command"])
                    return f"the command exited with {code}" if code else None
                elif "tcpSocket" in action:
                    _, writer = await asyncio.open_connection(
                        str(self.address), self._port(action["tcpSocket"])
                    )
                    writer.close()
                else:
                    return await self._get(action["httpGet"])
        except TimeoutError:
            return f"no answer within {timeout:g} s"
        except (OSError, aiohttp.ClientError, LookupError) as error:
            return str(error) or repr(error)
        return None

    async def _get(self, action: Object) -> str | None:
        host = network.authority(self.address, self._port(action))
        url = f"{action['scheme'].lower()}://{host}/{action.get('path', '').removeprefix('/')}"
        headers = [(header["name"], header["value"]) for header in action.get("httpHeaders", [])]
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.get(url, headers=headers, ssl=False, allow_redirects=False) as reply,
        ):
            return None if reply.ok else f"HTTP probe failed with statuscode: {reply.status}"

    def _port(self, action: Object) -> int:
        if isinstance(action["port"], int):
            return action["port"]
        for port in self.container.get("ports", []):
            if port.get("name") == action["port"]:
                return int(port["containerPort"])
        raise LookupError(f"the container has no port named {action['port']}")
