"""What `omnistage validate` can know of a voice."""

from collections.abc import Iterator

from omnistage.engines.piper.descriptor import PiperSource
from omnistage.engines.piper.voices import NAME
from omnistage.spec.faults import Fault
from omnistage.spec.pipeline import OmniPipeline
from omnistage.spec.preflight.surroundings import Surroundings
from omnistage.spec.stage import Stage


def faults(
    source: PiperSource, stage: Stage, pipeline: OmniPipeline, surroundings: Surroundings
) -> Iterator[Fault]:
    if source.voice.endswith(".onnx") or NAME.fullmatch(source.voice):
        yield Fault(("piper", "voice"), f"that {source.voice!r} can be had", is_doubt=True)
    else:
        yield Fault(
            ("piper", "voice"), "must be a name like en_US-ljspeech-medium, or the path of an .onnx file"
        )
