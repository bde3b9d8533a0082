"""Writes docs/omni-models.md and examples/omni/ from vLLM-Omni's registry."""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import yaml
from vllm_omni.config.pipeline_registry import OMNI_PIPELINES
from vllm_omni.config.stage_config import PipelineConfig

from omnistage.engines.vllm_omni.config.template import write_pipeline
from omnistage.engines.vllm_omni.config.topology import Topology, of_pipeline
from omnistage.engines.vllm_omni.pin import VLLM_OMNI
from omnistage.spec.parse import parse_pipeline
from omnistage_operator.images import Images
from omnistage_operator.observed import Observed
from omnistage_operator.render import render

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    "qwen3-omni": ("qwen3_omni_moe", "Qwen/Qwen3-Omni-30B-A3B-Instruct"),
    "qwen2.5-omni": ("qwen2_5_omni", "Qwen/Qwen2.5-Omni-7B"),
    "qwen3-tts": ("qwen3_tts", "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice"),
    "bagel": ("bagel", "ByteDance-Seed/BAGEL-7B-MoT"),
}
RUN = {
    "qwen3_omni_moe": "e2e/test_omni.py",
    "qwen3_tts": "tests/engines/vllm_omni/test_other_models.py",
    "bagel": "tests/engines/vllm_omni/test_other_models.py",
    "minicpmo_4_5": "tests/engines/vllm_omni/test_minicpm.py",
    "omnivoice": "tests/engines/vllm_omni/test_diffusion_models.py",
    "personaplex": "tests/engines/vllm_omni/test_personaplex.py",
    "qwen2_5_omni": "tests/engines/vllm_omni/test_other_models.py",
}
RAN, RENDERED, REFUSED = "run end to end", "rendered and validated", "not supported"
HEAD = """\
# vLLM-Omni's pipelines

<!-- Written by `make omni-catalog`. -->

vLLM-Omni {version} has {total} pipelines. [omni.md](omni.md) says how to serve one. **None has run with its
real weights, or on a GPU.**

- **{RAN}** ({ran}): a tiny checkpoint with random weights has answered through the gateway, on the CPU.
  MiniCPM-o's has a processor of our own, for a session's audio alone, and a stand-in for its vocoder.
- **{RENDERED}** ({rendered}): `omnistage init` writes a valid pipeline for it, and the operator renders
  that. No answer has come from it here.
- **{REFUSED}** ({refused}): `omnistage init` and the workers refuse it, for the reason given.

A diffusion model that has no pipeline of its own, such as Stable Diffusion 3, Flux or Qwen-Image, becomes
one stage named `diffusion`. Tiny checkpoints of these eight give vLLM-Omni's own results, in
`tests/engines/vllm_omni/test_diffusion_models.py`: Stable Diffusion 3, Flux, Flux Kontext, Qwen-Image,
Qwen-Image-Edit, Wan from text and from a picture, and Stable Audio.

| Pipeline | Stages | Outputs | State | Test, or reason |
|---|---|---|---|---|
"""


def topology_for(name: str) -> Topology:
    """Some pipelines are chosen by the checkpoint's configuration. This takes the default one."""
    entry: Any = OMNI_PIPELINES[name]
    if callable(entry):
        entry = max(
            (
                each
                for each in vars(sys.modules[entry.__module__]).values()
                if isinstance(each, PipelineConfig)
            ),
            key=lambda each: (each.model_type == name, len(each.stages)),
        )
    return of_pipeline(entry)


def state_of(name: str, topology: Topology) -> tuple[str, str]:
    if obstacle := topology.obstacle():
        return REFUSED, f"{obstacle[0].upper()}{obstacle[1:]}."
    for cpu in (False, True):
        text = write_pipeline(f"example/{name}", topology, cpu=cpu, pipeline=name)
        assert render(parse_pipeline(yaml.safe_load(text)), Observed(), Images())
    return (RAN, f"`{RUN[name]}`") if name in RUN else (RENDERED, "")


def files() -> dict[Path, str]:
    rows, counts = [], Counter[str]()
    for name in sorted(OMNI_PIPELINES, key=str.lower):
        topology = topology_for(name)
        state, note = state_of(name, topology)
        counts[state] += 1
        outputs = ", ".join(dict.fromkeys(part.output for part in topology.parts if part.output))
        rows.append(f"| `{name}` | {' → '.join(topology.names)} | {outputs} | {state} | {note} |\n")
    numbers = {
        "total": len(rows),
        "ran": counts[RAN],
        "rendered": counts[RENDERED],
        "refused": counts[REFUSED],
    }
    head = HEAD.format(version=VLLM_OMNI, RAN=RAN, RENDERED=RENDERED, REFUSED=REFUSED, **numbers)
    return {ROOT / "docs/omni-models.md": head + "".join(rows)} | {
        ROOT / f"examples/omni/{file}.yaml": write_pipeline(model, topology_for(name), cpu=False)
        for file, (name, model) in EXAMPLES.items()
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
