"""What `omnistage validate` can know of a `vllm` stage, from a table of the pinned version's flags."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any

from omnistage.engines.vllm.args import PARALLEL_FLAGS, PIPELINE_PARALLEL_FLAG, TENSOR_FLAGS
from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.settings import CHAT, TRANSCRIPTION
from omnistage.sampling import EMBEDDING_SETTINGS
from omnistage.spec.faults import Fault, suggest
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.preflight.surroundings import Surroundings
from omnistage.spec.stage import Stage

_SETTINGS = {"chat": CHAT, "transcription": TRANSCRIPTION, "embedding": EMBEDDING_SETTINGS}
_INSTEAD = {"lora-modules": "use `vllm.adapters`", "served-model-name": "use `servedModelNames`"}
_NOT_WITH_A_ROLE = ("data-parallel-size", "ec-transfer-config", "kv-offloading-size")
_SAME_CACHE = (*TENSOR_FLAGS, PIPELINE_PARALLEL_FLAG)
_NOT_WITH_OUR_CONNECTOR = ("decode-context-parallel-size", "prefill-context-parallel-size")


@cache
def _table() -> dict[str, Any]:
    """For each flag: `server` if it is its HTTP server's, the name of a type, a list of choices, or `any`."""
    table: dict[str, Any] = json.loads(files(__package__).joinpath("flags.json").read_bytes())
    return table


def faults(
    source: VllmSource, stage: Stage, pipeline: OmniPipeline, surroundings: Surroundings
) -> Iterator[Fault]:
    yield Fault(("vllm", "model"), f"that {source.model!r} can be had, and fits in memory", is_doubt=True)
    has_other_vllm = bool(stage.image or pipeline.spec.runtime_version)
    for flag, value in source.args.items():
        yield from _flag_faults(flag, value, has_other_vllm)
    for name in stage.params.keys() - (known := _SETTINGS[source.task]):
        yield Fault(("params", name), f"not a setting of this stage; {suggest(name, known)}")
    if source.role:
        yield from _split_faults(source, stage, pipeline)


def _flag_faults(flag: str, value: Any, has_other_vllm: bool) -> Iterator[Fault]:
    flags, version = _table()["flags"], _table()["version"]
    at, (name, dot, _) = ("vllm", "args", flag), flag.partition(".")
    if (kind := flags.get(name)) is None:
        ours = [each for each in flags if flags[each] != "server"]
        if has_other_vllm and not get_close_matches(name, ours, 1, 0.9):
            yield Fault(at, f"that this image's vLLM has the flag, which {version} lacks", is_doubt=True)
        else:
            yield Fault(
                at, f"vLLM {version} has no such flag; {suggest(name, ours, 'see `vllm serve --help=all`')}"
            )
    elif kind == "server":
        fix = _INSTEAD.get(name, "remove it")
        yield Fault(at, f"it is a flag of vLLM's HTTP server, which a stage does not run; {fix}")
    elif value is None or dot:
        return
    elif kind == "bool" and not isinstance(value, bool):
        yield Fault(at, f"must be true or false, not {value!r:.60}")
    elif kind in ("int", "float") and not _is_number(value, int if kind == "int" else float):
        yield Fault(at, f"must be a {'whole ' * (kind == 'int')}number, not {value!r:.60}")
    elif isinstance(kind, list) and str(value) not in kind:
        yield Fault(
            at,
            f"{value!r:.60} is no value of vLLM {version}; {suggest(str(value), kind)}",
            is_doubt=has_other_vllm,
        )


def _is_number(value: Any, kind: type) -> bool:
    try:
        kind(str(value))
    except ValueError:
        return False
    return True


def _split_faults(source: VllmSource, stage: Stage, pipeline: OmniPipeline) -> Iterator[Fault]:
    refused = _NOT_WITH_A_ROLE + (() if "kv-transfer-config" in source.args else _NOT_WITH_OUR_CONNECTOR)
    for flag in refused if source.role != "encode" else _NOT_WITH_A_ROLE[:2]:
        if source.args.get(flag) not in (None, 1, "1"):
            yield Fault(("vllm", "args", flag), "a stage with a `role` cannot have it")
    for helper in (each for each in pipeline.stages if each.name in stage.inputs):
        if (theirs := VllmSource.of(helper)) and theirs.role == "prefill":
            for flag in _SAME_CACHE if "kv-transfer-config" not in source.args else ("revision",):
                ours, other = source.args.get(flag), theirs.args.get(flag)
                if flag in PARALLEL_FLAGS and max(stage.nodes, helper.nodes) > 1:
                    ours, other = ours or 1, other or 1
                if str(ours) != str(other):  # one that is unset may come to the same by default
                    is_doubt = flag != "revision" and None in (ours, other)
                    what = "that it is" if is_doubt else "it must be"
                    yield Fault(
                        ("vllm", "args", flag), f"{what} the same as in {helper.name!r}", is_doubt=is_doubt
                    )
