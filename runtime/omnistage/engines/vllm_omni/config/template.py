"""The OmniPipeline that `omnistage init` prints."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any

import yaml

from omnistage.engines.vllm.faults import SetupError
from omnistage.engines.vllm_omni.config.rules import CONDUCTOR, MODEL_WIDE_ARGS, RESERVED_ARGS
from omnistage.engines.vllm_omni.config.topology import SERVED, Part, Topology
from omnistage.engines.vllm_omni.plugins import DEFAULT_CONNECTOR
from omnistage.spec.base import RESERVED_NAMES

_SHOWN = ("tensor_parallel_size", "max_num_seqs", "max_model_len")
"""The defaults that people change most. The others hold too, unseen."""
_CPU_TOKENS = 4096
_HEAD = """\
# {model}, one stage to a pod: {stages}.
# omnistage adds the conductor, which builds each stage's requests and needs no GPU.
# `args` are the settings of a stage in vLLM-Omni's deploy files. They lie over vLLM-Omni's defaults.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: {name}
spec:
  servedModelNames: {served}"""
_FOR_CLUSTERS = """\
  # Stages share GPUs as in vLLM-Omni's deploy file. Give those with `gpu` `replicas` or `autoscaling`.
  # For a stage to scale alone, replace its `colocateWith` with `gpu`, and raise `gpu-memory-utilization`."""


def write_pipeline(
    model: str,
    topology: Topology,
    *,
    cpu: bool,
    deploy: Path | None = None,
    pipeline: str | None = None,
    trusted: bool = False,
) -> str:
    """`deploy` is a user's own deploy file, all of whose settings are kept."""
    content, defaults = topology.defaults(deploy, None if cpu else "cuda"), topology.defaults()
    name = _label(Path(model).name)
    names = [_label(part.name) for part in topology.parts]
    names = [f"{each}-stage" if each in (*RESERVED_NAMES, CONDUCTOR) else each for each in names]
    shared: dict[str, Any] = {"pipeline": pipeline} if pipeline else {}
    if trusted:
        shared["trust-remote-code"] = True
    if content.get("session_mode") == "duplex":
        shared["session-mode"] = "duplex"
    if deploy:
        shared |= _model_wide(content, defaults)
    served = _inline(list(dict.fromkeys([name, model])))
    lines = [_HEAD.format(model=" ".join(model.split()), stages=" -> ".join(names), name=name, served=served)]
    lines += [] if cpu else [_FOR_CLUSTERS]
    lines.append("  stages:")
    outputs: set[str | None] = set()
    hosts = _hosts(content["stages"])
    for place, (part, entry) in enumerate(zip(topology.parts, content["stages"], strict=True)):
        if entry.pop("async_chunk", None) != defaults["stages"][place].get("async_chunk"):
            raise SetupError(f"stage {place} sets `async_chunk` for itself; set it for the whole file")
        fields: dict[str, Any] = {"inputs": names[place - 1 : place]} if place else {}
        if part.output in SERVED and part.output not in outputs:
            fields["output"] = part.output
        outputs.add(part.output)
        replicas = int(entry.get("num_replicas", 1))
        if replicas > 1 and not cpu:
            fields["replicas"] = replicas
        if not cpu and hosts[place] != place:
            fields["colocateWith"] = names[hosts[place]]
        elif not cpu:
            devices = len(str(entry.get("devices") or 0).split(","))
            fields["gpu"] = {"count": max(devices // replicas, entry.get("tensor_parallel_size") or 1)}
        if deploy and entry.get("env"):
            fields["env"] = [{"name": key, "value": str(value)} for key, value in entry["env"].items()]
        args = shared | _args(part, entry, cpu, everything=deploy is not None)
        if not cpu and hosts.count(hosts[place]) > 1 and (share := entry.get("gpu_memory_utilization")):
            args["gpu-memory-utilization"] = share
        lines += _stage(names[place], fields, model, part, args)
    return "\n".join(lines) + "\n"


def _hosts(entries: Sequence[Mapping[str, Any]]) -> list[int]:
    """For each stage, the first that has the very same devices. One with several replicas has its own."""
    devices = [
        {each.strip() for each in str(entry.get("devices", 0)).split(",")}
        if int(entry.get("num_replicas", 1)) == 1
        else {place}
        for place, entry in enumerate(entries)
    ]
    shares = [entry.get("gpu_memory_utilization") for entry in entries]

    def fit(shared: object) -> bool:
        """Some files name no shares, or shares that only vLLM-Omni's order of starting allows."""
        mates = [share for share, each in zip(shares, devices, strict=True) if each == shared]
        return all(share and share >= 0.05 for share in mates) and round(sum(filter(None, mates)), 6) <= 1

    return [devices.index(each) if fit(each) else place for place, each in enumerate(devices)]


def _args(part: Part, entry: Mapping[str, Any], cpu: bool, everything: bool) -> dict[str, Any]:
    args = {key: value for key, value in entry.items() if (everything or key in _SHOWN) and key != "env"}
    if cpu:
        for_gpus = ("gpu_memory_utilization", "moe_backend", "async_scheduling", "enforce_eager")
        args = {key: value for key, value in args.items() if "parallel" not in key and key not in for_gpus}
        if not part.is_diffusion:
            args["max_num_seqs"] = min(entry.get("max_num_seqs") or 4, 4)
            args["max_model_len"] = min(entry.get("max_model_len") or _CPU_TOKENS, _CPU_TOKENS)
            args["max_num_batched_tokens"] = _CPU_TOKENS
    elif not everything and not part.is_diffusion:
        args["gpu_memory_utilization"] = 0.9
    flags = {key.replace("_", "-"): value for key, value in args.items()}
    if "kv-transfer-config" in flags:
        raise SetupError(
            f"stage {part.name!r} has a `kv_transfer_config`, and omnistage moves all data itself"
        )
    return {flag: value for flag, value in flags.items() if flag not in RESERVED_ARGS}


def _model_wide(content: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    wide = {flag: content[key] for flag in MODEL_WIDE_ARGS if (key := flag.replace("-", "_")) in content}
    wide.setdefault("async-chunk", True)  # what a file means that does not say
    extra: dict[str, Any] = {}
    of_model = {
        key
        for connector in (defaults.get("connectors") or {}).values()
        if connector["name"] == DEFAULT_CONNECTOR
        for key in connector.get("extra") or {}
    }
    for connector in (content.get("connectors") or {}).values():
        # Another connector's own settings, such as its ports, mean nothing here.
        plain = connector.get("name") == DEFAULT_CONNECTOR
        extra |= {
            key: value for key, value in (connector.get("extra") or {}).items() if plain or key in of_model
        }
    return wide | ({"connector-extra": extra} if extra else {})


def _stage(
    name: str, fields: Mapping[str, Any], model: str, part: Part, args: Mapping[str, Any]
) -> Iterator[str]:
    yield f"    - name: {name}"
    yield from (f"      {key}: {_inline(value)}" for key, value in fields.items())
    yield "      vllmOmni:"
    yield f"        model: {_inline(model)}"
    yield f"        stage: {_inline(part.name)}"
    if args:
        yield "        args:"
        yield from (f"          {_inline(flag)}: {_inline(value)}" for flag, value in args.items())


def _inline(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=inf, sort_keys=False).strip()[1:-1]


def _label(text: str) -> str:
    label = re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-")
    return label if label[:1].isalpha() else f"omni-{label}".rstrip("-")
