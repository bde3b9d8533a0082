"""One connection's state, and what each of the client's events does to it."""

from time import monotonic, time
from typing import Any

from msgspec import json, to_builtins

from omnistage.chunks import Audio
from omnistage.gateway.openai.voices import Voices
from omnistage.gateway.pipeline import Pipeline
from omnistage.gateway.playground.waterfall import Waterfall
from omnistage.gateway.realtime import events
from omnistage.gateway.realtime.abilities import Abilities
from omnistage.gateway.realtime.audio.formats import from_base64
from omnistage.gateway.realtime.audio.heard import USUAL_PACE
from omnistage.gateway.realtime.audio.hearing import Hearing
from omnistage.gateway.realtime.audio.turn import Turn, Way
from omnistage.gateway.realtime.audio.turn_detection import InputBuffer, Paused, Started, Stopped
from omnistage.gateway.realtime.draft import Draft
from omnistage.gateway.realtime.history import MAX_BYTES, History
from omnistage.gateway.realtime.items import Call, Item, Message, Part, item_from
from omnistage.gateway.realtime.outbox import Outbox, new_name
from omnistage.gateway.realtime.response import Response, Wish
from omnistage.gateway.realtime.settings import Settings
from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.server.json_limits import JsonMeter
from omnistage.gateway.server.tasks import own_turn
from omnistage.routing.affinity import Affinity
from omnistage.routing.failure import Failure

MAX_SECONDS = 3600
_MAX_RESPONSES = 4
_MAX_SETTINGS_BYTES = 4 << 20
"""They are shown whole at each change, and go to the stages with each response."""
_SILENCE = "(The user says nothing.)"
_FOLLOW_UP_SECONDS = 5
"""A turn is not over for this long after the client adds an item or is asked to call a function."""


class Session:
    goodbye = None
    """It never ends by itself."""

    def __init__(
        self,
        pipeline: Pipeline,
        voices: Voices,
        abilities: Abilities,
        settings: Settings,
        timed: bool,
        outbox: Outbox,
    ) -> None:
        self.outbox = outbox
        self._pipeline, self._voices, self._abilities, self._timed = pipeline, voices, abilities, timed
        self._identity = {
            "id": new_name("sess"),
            "object": "realtime.session",
            "expires_at": int(time()) + MAX_SECONDS,
        }
        self._history = History(self.outbox)
        self._buffer = InputBuffer()
        self._affinity = Affinity.of(self._identity["id"], is_new=False)
        self._hearing = Hearing(pipeline, self.outbox, self._affinity, self._on_heard)
        self._draft = Draft(self._hearing)
        self._responses: list[Response] = []
        self._unanswered: list[Part] = []
        """Turns that were detected, and that the server is to answer by itself."""
        self._turn_id = new_name("item")
        self._waterfall: Waterfall | None = None
        self._follow_up_until = 0.0
        self._idle_since_ms: int | None = None
        """On the input's clock: when the last answer has been played. None once the user does anything."""
        self._pace = USUAL_PACE
        self._closed = False
        self._configure(settings, "session.created")

    @property
    def between_turns(self) -> bool:
        busy = self._responses or self._hearing.pending or self._buffer.in_turn
        return not busy and monotonic() > self._follow_up_until

    @property
    def size(self) -> int:
        responses = sum(response.wish.size for response in self._responses)
        return self._buffer.size + self._history.size + self._settings_size + responses

    def close(self) -> None:
        self._closed = True
        self._draft.discard()
        self._hearing.close()
        for response in list(self._responses):
            response.cancel("client_cancelled")
        # A session and its parts refer to each other, so the cycle collector would free these, and late.
        self._history.clear()
        self._buffer.clear()
        self._settings, self._unanswered = Settings(), []

    async def handle(self, fields: dict[str, Any], claim: Claim) -> None:
        """Raises `Failure`, and then has changed nothing. `claim` is the event's, and ends with it."""
        event = events.parse_event(fields)
        is_live = self._draft.turn and self._draft.turn.way == "live"
        if not (is_live or isinstance(event, events.AppendAudio)):
            self._draft.discard()
        match event:
            case events.AppendAudio():
                await self._append(await from_base64(event.audio, "audio", claim))
            case events.CommitAudio():
                claim.take(2 * self._buffer.size)
                self._make_room(2 * self._buffer.size)
                self._commit(self._buffer.commit())
                self._expect_follow_up()
            case events.ClearAudio():
                self._buffer.clear()
                self._next_turn()
                self.outbox.send("input_audio_buffer.cleared")
            case events.UpdateSession():
                settings = self._changed(event.session, "session")
                if claim.size > 1 << 20:
                    await own_turn()
                self._configure(settings, "session.updated")
            case events.CreateItem():
                await self._create(event, claim)
            case events.RetrieveItem():
                item = self._history.find(event.item_id, "item_id")
                self.outbox.send("conversation.item.retrieved", item=item.shown())
            case events.DeleteItem():
                self._history.delete(self._history.find(event.item_id, "item_id"))
            case events.TruncateItem():
                self._truncate(event)
            case events.CreateResponse():
                await self._respond_to(event.response or events.ResponseFields(), claim)
            case events.CancelResponse():
                self._cancel(event.response_id)
        self._respond_if_owed()

    def _changed(self, changes: dict[str, object], param: str) -> Settings:
        # A client may send back the session that it was shown.
        settings = self._settings.updated(
            {k: v for k, v in changes.items() if k not in self._identity}, param
        )
        self._abilities.check(settings, param)
        if changes and len(json.encode(settings)) > _MAX_SETTINGS_BYTES:
            raise invalid(
                param, f"the settings take more than {_MAX_SETTINGS_BYTES >> 20} MiB", "invalid_value"
            )
        return settings

    def _configure(self, settings: Settings, type_: str) -> None:
        meter = JsonMeter()
        meter.add(json.encode(settings))
        if self._draft.turn and self._draft.turn.settings != settings:
            self._draft.discard()
        self._settings, self._settings_size = settings, meter.decoded_bytes
        self._buffer.configure(settings.audio.input.format, settings.audio.input.turn_detection)
        self.outbox.send(type_, session=to_builtins(settings) | self._identity)

    async def _append(self, data: bytes) -> None:
        self._abilities.check_input("audio", "audio", self._settings)
        self._buffer.check_room(len(data))
        sound = self._settings.audio.input
        for start in range(0, len(data), size := sound.format.bytes_a_second // 4):
            for change in list(self._buffer.append(data[start : start + size])):
                assert sound.turn_detection
                match change:
                    case Started():
                        self._on_speech(change.ms, sound.turn_detection.interrupt_response)
                    case Stopped():
                        self._on_silence(change.ms, change.audio, sound.turn_detection.create_response)
                    case _ if not self._hearing.takes_live_input(self._settings):
                        self._speculate(change.audio if isinstance(change, Paused) else None)
            self._pass_on_live_audio()
            self._check_idle()
            if start + size < len(data):
                await own_turn()

    def _speculate(self, audio: Audio | None) -> None:
        """On the turn up to a pause, until speech goes on."""
        self._draft.discard()
        if audio and self._hearing.can_begin_early(self._settings):
            self._draft.begin(self._new_turn(audio, "speculative"))
            self._draft_response()

    def _draft_response(self) -> None:
        turn, rules = self._draft.turn, self._settings.audio.input.turn_detection
        answers = rules and rules.create_response and self._settings.type == "realtime"
        is_busy = self._draft.response or self._answering or self._hearing.pending
        if is_busy or not (answers and turn and turn.way == "speculative"):
            return
        if not self._hearing.replaces_audio or (turn.is_heard and turn.part.as_typed.strip()):
            items = [*self._history.items, turn.item]
            self._draft.response = self._new_response(self._settings, items, True, None, 0, turn.waterfall)

    def _pass_on_live_audio(self) -> None:
        if not self._buffer.in_turn:
            return
        if not self._draft.turn and self._hearing.takes_live_input(self._settings):
            self._draft.begin(self._new_turn(None, "live"))
        if (turn := self._draft.turn) and turn.way == "live" and (audio := self._buffer.since(turn.samples)):
            turn.add_audio(audio)

    def _new_turn(self, audio: Audio | None, way: Way) -> Turn:
        item = Message("user", [Part("input_audio", audio=audio)], id=self._turn_id)
        return Turn(item, 0, self._settings, Waterfall(), self.outbox, way)

    def _next_turn(self) -> None:
        self._draft.discard()
        self._turn_id, self._draft.has_told = new_name("item"), False

    def _check_idle(self) -> None:
        rules, since, now = (
            self._settings.audio.input.turn_detection,
            self._idle_since_ms,
            self._buffer.now_ms,
        )
        if since is None or not (rules and rules.idle_timeout_ms) or now - since < rules.idle_timeout_ms:
            return
        item = Message("user", [Part("input_text", _SILENCE)], id=new_name("item"))
        self._make_room(item.size)
        self.outbox.send(
            "input_audio_buffer.timeout_triggered", audio_start_ms=since, audio_end_ms=now, item_id=item.id
        )
        self._add(item, self._history.last)
        self._respond(self._settings, None, True, None, 0)

    def _on_speech(self, ms: int, interrupt: bool) -> None:
        self._idle_since_ms = None
        self._next_turn()
        self.outbox.send("input_audio_buffer.speech_started", audio_start_ms=ms, item_id=self._turn_id)
        if interrupt and (response := self._answering):
            response.cancel("turn_detected")

    def _on_silence(self, ms: int, audio: Audio, answer: bool) -> None:
        self.outbox.send("input_audio_buffer.speech_stopped", audio_end_ms=ms, item_id=self._turn_id)
        self._make_room(audio.samples.nbytes)
        part = self._commit(audio)
        if answer and self._settings.type == "realtime":
            self._unanswered.append(part)
            self._respond_if_owed()
        else:
            self._expect_follow_up()

    def _commit(self, audio: Audio) -> Part:
        if not (turn := self._draft.end_turn(audio)):
            turn = self._new_turn(audio, "whole")
            turn.tells_deltas = not self._draft.has_told
            self._hearing.begin(turn)
        item, last = turn.item, self._history.last
        self._turn_id, self._draft.has_told = new_name("item"), False
        self.outbox.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=last and last.id)
        self._add(item, last, turn)
        return turn.part

    async def _create(self, event: events.CreateItem, claim: Claim) -> None:
        item = await self._item_from(event.item, "item", claim)
        self._history.check_new(item)
        after = None if event.previous_item_id == "root" else self._history.last
        if event.previous_item_id not in (None, "root"):
            after = self._history.find(event.previous_item_id or "", "previous_item_id")
        self._make_room(item.size)
        self._add(item, after)
        self._expect_follow_up()

    async def _item_from(self, new: events.NewItem, param: str, claim: Claim) -> Item:
        item = await item_from(new, self._settings.audio.input.format, param, claim)
        for part in item.parts if isinstance(item, Message) else ():
            if part.audio or part.type == "input_image":
                self._abilities.check_input(
                    part.type.removeprefix("input_"), f"{param}.content", self._settings
                )
        return item

    def _make_room(self, size: int) -> None:
        self._history.make_room(size, may_drop=self._settings.truncation != "disabled")

    def _add(self, item: Item, after: Item | None, turn: Turn | None = None) -> None:
        self._idle_since_ms = None
        self._history.add(item, after)
        self._history.announce("conversation.item.done", item)
        self._waterfall = turn.waterfall if turn and turn.way != "live" else Waterfall()
        if turn:
            self._hearing.commit(turn)
        elif isinstance(item, Message):
            self._hearing.start(item, self._settings, self._waterfall, announce=True)

    def _truncate(self, event: events.TruncateItem) -> None:
        item = self._history.find(event.item_id, "item_id")
        parts = item.parts[event.content_index :] if isinstance(item, Message) else []
        if not parts or not (listener := parts[0].listener):
            raise invalid(
                "item_id", "only the audio of an answer can be truncated", "unsupported_content_type"
            )
        if event.audio_end_ms > (length := round(listener.seconds * 1000)) + 1:
            raise invalid("audio_end_ms", f"the audio is only {length} ms long", "invalid_value")
        listener.cut_at = event.audio_end_ms / 1000
        self.outbox.send(
            "conversation.item.truncated",
            item_id=item.id,
            content_index=event.content_index,
            audio_end_ms=event.audio_end_ms,
        )

    @property
    def _answering(self) -> Response | None:
        return next((response for response in self._responses if response.wish.history), None)

    async def _respond_to(self, fields: events.ResponseFields, claim: Claim) -> None:
        if self._settings.type == "transcription":
            raise invalid("type", "a transcription session makes no responses", "invalid_value")
        settings, in_band = self._changed(fields.overrides, "response"), fields.conversation != "none"
        items: list[Item] = []
        for place, new in enumerate(fields.input or ()):
            param = f"response.input[{place}]"
            items.append(
                self._history.find(new.id, f"{param}.id")
                if isinstance(new, events.Reference)
                else await self._item_from(new, param, claim)
            )
        if in_band and (active := self._answering):
            message = f"the response {active.id} is in progress; wait for it, or cancel it"
            raise invalid(None, message, "conversation_already_has_active_response")
        if not in_band and sum(not each.wish.history for each in self._responses) >= _MAX_RESPONSES:
            raise Failure(
                429, f"{_MAX_RESPONSES} responses are in progress already", code="too_many_responses"
            )
        if sum(item.size for item in items) > MAX_BYTES:
            raise invalid("response.input", f"it is larger than {MAX_BYTES >> 20} MiB", "invalid_value")
        if in_band:
            self._make_room(0)
        for item in set(items).difference(self._history.items):
            if isinstance(item, Message) and self._hearing.is_needed_later:
                self._hearing.start(item, settings, Waterfall(), announce=False)
        self._respond(settings, None if fields.input is None else items, in_band, fields.metadata, claim.size)

    def _on_heard(self, item: Message) -> None:
        self._history.measure(item)
        self._respond_if_owed()
        self._draft_response()

    def _respond_if_owed(self) -> None:
        """A cough that turns out to hold no word gets no answer."""
        if not self._unanswered or self._closed or self._buffer.speaking or self._answering:
            return
        if self._hearing.replaces_audio and self._hearing.pending:
            return
        parts, self._unanswered = self._unanswered, []
        if not self._hearing.replaces_audio or any(part.as_typed.strip() for part in parts):
            self._respond(self._settings, None, True, None, 0)

    def _respond(
        self,
        settings: Settings,
        items: list[Item] | None,
        in_band: bool,
        metadata: dict[str, object] | None,
        size: int,
    ) -> None:
        waterfall = (self._waterfall if in_band else None) or Waterfall()
        response = None
        if in_band:
            self._unanswered, self._waterfall, self._follow_up_until = [], None, 0
            self._idle_since_ms = None
            response = self._draft.take_response(self._history.items)
        items = list(self._history.items) if items is None else items
        response = response or self._new_response(settings, items, in_band, metadata, size, waterfall)
        self._responses.append(response)
        response.confirm()

    def _new_response(
        self,
        settings: Settings,
        items: list[Item],
        in_band: bool,
        metadata: dict[str, object] | None,
        size: int,
        waterfall: Waterfall,
    ) -> Response:
        wish = Wish(
            settings=settings,
            voices=self._voices,
            items=items,
            history=self._history if in_band else None,
            metadata=metadata,
            pace=self._pace * (settings.audio.output.speed or 1),
            waterfall=waterfall if self._timed else None,
            hearing=self._hearing,
            affinity=self._affinity,
            size=size + sum(item.size for item in items),
        )
        return Response(self._pipeline, self.outbox, wish, self._on_response_done)

    def _on_response_done(self, response: Response) -> None:
        self._responses.remove(response)
        for item in set(response.wish.items).difference(self._history.items):
            item.drop()
        if (listener := response.listener) and response.status == "completed" and listener.seconds > 1:
            self._pace = listener.pace / (response.wish.settings.audio.output.speed or 1)
        if isinstance(self._history.last, Call):
            self._expect_follow_up()
        elif response.wish.history and response.status != "failed" and not self._buffer.speaking:
            playing = listener.seconds_left(monotonic()) if listener else 0
            self._idle_since_ms = self._buffer.now_ms + round(1000 * playing)
        response.wish.items = []
        self._respond_if_owed()

    def _cancel(self, id_: str | None) -> None:
        response = (
            next((each for each in self._responses if each.id == id_), None) if id_ else self._answering
        )
        if response is None:
            raise invalid(None, "there is no such response in progress", "response_cancel_not_active")
        response.cancel("client_cancelled")

    def _expect_follow_up(self) -> None:
        if self._settings.type == "realtime":
            self._follow_up_until = monotonic() + _FOLLOW_UP_SECONDS
