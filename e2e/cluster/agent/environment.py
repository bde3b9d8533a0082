"""A container's environment and command line, by the kubelet's rules."""

import re

from e2e.cluster import network
from e2e.cluster.agent.api import Object
from e2e.cluster.agent.references import ConfigError, References
from e2e.cluster.control_plane import API_PORT
from e2e.cluster.images import Image


async def environment(container: Object, references: References) -> dict[str, str]:
    env = await _service_variables(references)
    for source in container.get("envFrom", []):
        kind = "secret" if "secretRef" in source else "configMap"
        data = await references.data(kind, source[f"{kind}Ref"])
        env |= {source.get("prefix", "") + key: value.decode() for key, value in data.items()}
    for variable in container.get("env", []):
        name, source = variable["name"], variable.get("valueFrom")
        if source is None:
            env[name] = expand(variable.get("value", ""), env)
        elif reference := source.get("secretKeyRef") or source.get("configMapKeyRef"):
            kind = "secret" if "secretKeyRef" in source else "configMap"
            data = await references.data(kind, reference)
            if reference["key"] in data:
                env[name] = data[reference["key"]].decode()
            elif not reference.get("optional"):
                raise ConfigError(f"couldn't find key {reference['key']} in {kind} {reference['name']}")
        else:
            env[name] = references.downward(source, container["name"])
    return env


def command_line(container: Object, image: Image, env: dict[str, str]) -> list[str]:
    command, args = ([expand(word, env) for word in container.get(key, [])] for key in ("command", "args"))
    return command + args if command else [*image.entrypoint, *(args or image.cmd)]


def expand(text: str, env: dict[str, str]) -> str:
    """Replaces `$(NAME)` where NAME is set. `$$` is a plain dollar sign."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


async def _service_variables(references: References) -> dict[str, str]:
    services = {}
    if references.pod["spec"].get("enableServiceLinks", True):
        for service in (await references.api.insist("GET", references.path("services")))["items"]:
            spec = service["spec"]
            if spec.get("clusterIP", "None") != "None":
                services[service["metadata"]["name"]] = spec["clusterIP"], spec["ports"][0]["port"]
    # Nothing answers at a cluster IP, so pods get the API server's own address.
    services["kubernetes"] = network.HOST, API_PORT
    env = {}
    for name, (host, port) in services.items():
        prefix = name.upper().replace("-", "_")
        env[f"{prefix}_SERVICE_HOST"] = str(host)
        env[f"{prefix}_SERVICE_PORT"] = str(port)
        env[f"{prefix}_PORT"] = f"tcp://{host}:{port}"
    return env
