"""What a session may ask of this pipeline. A wish that cannot be met is refused when it is made."""

from typing import Any

from omnistage.gateway.pipeline import Pipeline
from omnistage.gateway.realtime.response import plan_for
from omnistage.gateway.realtime.settings import Input, Settings, Sound, Transcription, TurnDetection
from omnistage.gateway.server.errors import invalid
from omnistage.routing.failure import Failure
from omnistage.routing.plan import Plan, not_served
from omnistage.spec.faults import suggest
from omnistage.transport.codec import mask_of


class Abilities:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._graph = pipeline, pipeline.graph
        self._stages = {name for node in self._graph.nodes for name in (node.name, *node.members)}
        self._transcribes = bool(pipeline.taps.route)
        self._answers = bool(self._graph.outputs.keys() & {"text", "audio"})

    def first_settings(self, model: str | None, intent: str | None, preset: dict[str, Any]) -> Settings:
        if intent not in (None, "transcription"):
            raise invalid("intent", "must be transcription, or left out", "invalid_value")
        if not self._answers and not self._transcribes:
            raise Failure(
                404, "this pipeline has no text, audio or transcript output", code="route_not_served"
            )
        model = self._pipeline.model_named(model)
        transcription = Transcription(model=model) if self._transcribes else None
        settings = Settings(
            type="realtime" if self._answers and not intent else "transcription",
            model=model,
            output_modalities=["audio" if "audio" in self._graph.outputs else "text"],
            audio=Sound(input=Input(transcription=transcription, turn_detection=TurnDetection())),
        ).updated(preset, "session")
        self.check(settings, "session")
        return settings

    def check(self, settings: Settings, param: str) -> None:
        self._pipeline.model_named(settings.model)
        for name in settings.stage_params.keys() - self._stages:
            hint = suggest(name[:70], self._stages)
            raise invalid(f"{param}.stage_params", f"unknown stage {name!r:.70}; {hint}")
        if not self._transcribes and (settings.audio.input.transcription or settings.type == "transcription"):
            where = f"{param}.{'type' if settings.type == 'transcription' else 'audio.input.transcription'}"
            raise invalid(where, not_served("transcription"), "unsupported_parameter")
        if settings.type == "transcription":
            return
        if (wanted := settings.output_modalities[0]) not in self._graph.outputs:
            raise invalid(
                f"{param}.output_modalities", f"this pipeline has no {wanted} output", "invalid_value"
            )
        rules = settings.audio.input.turn_detection
        if rules and rules.idle_timeout_ms:
            self.check_input("text", f"{param}.audio.input.turn_detection.idle_timeout_ms", settings)
        if plan := self._plan(settings, "text") or self._plan(settings, "audio"):
            chat = settings.as_chat()
            chat.settings(plan, chat.given("voice"))

    def check_input(self, kind: str, param: str, settings: Settings) -> None:
        if not (kind == "audio" if settings.type == "transcription" else self._plan(settings, kind)):
            raise invalid(param, f"no stage of this pipeline takes {kind}", "unsupported_content_type")

    def _plan(self, settings: Settings, kind: str) -> Plan | None:
        try:
            return plan_for(self._pipeline, settings, mask_of([kind]))
        except Failure:
            return None
