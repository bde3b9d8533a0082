"""The interface between a worker and the code that computes a stage."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from omnistage.chunks import Chunk

Method = TypeVar("Method", bound=Callable[..., Any])


class RequestError(Exception):
    """The request is at fault. The client gets `status` and the message."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None):
        if not 400 <= status < 500:
            raise ValueError(f"a RequestError's status is from 400 to 499, not {status}")
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class StageError(Exception):
    """A stage that was called has failed. Unless it is caught, the client gets `status` and the message."""

    may_start_over = False
    """The stage's replica was lost after the caller had read from it. Running the caller again would help."""

    def __init__(self, message: str, *, stage: str, status: int = 502, code: str | None = None):
        super().__init__(message)
        self.stage, self.status, self.code = stage, status, code


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


class Input(Protocol):
    """Chunks as they arrive: `async for` in an async `generate`, `for` in a plain one."""

    def __aiter__(self) -> AsyncIterator[Any]: ...
    def __iter__(self) -> Iterator[Any]: ...


class Call(Input, Protocol):
    """One run of another stage. Read its chunks, or give it to another call as an input."""

    finish_reason: str | None
    usage: Usage | None
    """Both are set once it has been read to its end."""

    def cancel(self) -> None: ...


class Clock(Protocol):
    """Says when a request is being computed, for its compute time and its stage's queue depth.

    The worker sees to it while `generate` waits for its input, its calls or its readers.
    """

    def compute_in_background(self, computing: bool) -> None: ...

    def note_speech(self, seconds: float) -> None:
        """For a stage whose work becomes speech further on. The worker sees to the `Audio` that it yields."""


Caller = Callable[
    ["Request", str, Sequence[Any], Mapping[str, Any], Sequence[Mapping[str, Any]], Collection[str] | None],
    Call,
]


@dataclass(eq=False, kw_only=True)
class Request:
    """One request, as one stage sees it."""

    id: str
    input: Input
    """All inputs, merged as they arrive. From the client: the parts of the last user message."""
    inputs: Mapping[str, Input] = field(default_factory=dict)
    """One input, by its name in the stage's `inputs`. A chunk is read once, here or from `input`."""
    messages: Sequence[Mapping[str, Any]] = ()
    """The conversation in OpenAI's format, with earlier spoken turns as text."""
    params: Mapping[str, Any] = field(default_factory=dict)
    """The stage's `params`, overlaid with the request's own settings."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    deadline: float = float("inf")
    """When the request times out, on the clock of `time.time()`."""
    wanted: Collection[str] = ()
    """The chunk types that anyone will read from this stage. An engine can spare itself the others."""
    affinity: str = ""
    """The same for the turns of one conversation, and for others that open alike. It is no identity."""
    resumed: Sequence[Any] = ()
    """For an engine that `can_resume`: the chunks that a lost replica had yielded. Yield what follows."""
    caller: Caller | None = field(default=None, repr=False)
    """What carries out `call`."""
    clock: Clock | None = field(default=None, repr=False)
    skip_input: Callable[[str, int], None] = field(default=lambda stage, offset: None, repr=False)
    """Tells a `prefill` stage that its chunks before that offset are of no use here."""
    wanted_from: int = field(default=0, init=False, repr=False)
    """What such a stage has been told."""
    finish_reason: str | None = field(default=None, init=False)
    usage: Usage | None = field(default=None, init=False)

    def call(
        self,
        stage: str,
        *inputs: Chunk | AsyncIterable[Chunk],
        params: Mapping[str, Any] | None = None,
        messages: Sequence[Mapping[str, Any]] | None = None,
        wanted: Collection[str] | None = None,
    ) -> Call:
        """Start a run of a stage that this one lists in `calls`.

        With `messages` and no input, it gets the text of their last one from the user.
        With `wanted`, the caller reads those chunk types, even if the call is another's input too.
        A refusal raises `RequestError`, and any other failure `StageError`, here or where the call is read.
        """
        if self.caller is None:
            raise ValueError(f"this stage does not list {stage!r} in its `calls`")
        if not inputs and messages is None:  # the request's own have passed no guard
            raise ValueError("a call needs an input, such as request.input, or `messages` of its own")
        messages = self.messages if messages is None else messages
        return self.caller(self, stage, inputs, params or {}, messages, wanted)

    def finish(self, reason: str | None = None, usage: Usage | None = None) -> None:
        """Set what rides on the stream's end. What a stage leaves unset is taken from its inputs."""
        if reason is not None:
            self.finish_reason = reason
        if usage is not None:
            self.usage = usage


class Engine:
    """A stage's code. Each replica makes one instance, from the stage's `options`."""

    deterministic: bool = False
    """The same inputs give the same chunks, so that a lost replica's requests can be replayed."""

    max_concurrency: int | None = None
    """Requests at once where the stage sets no `maxConcurrency`. Unset: 32, or 1 for a plain `generate`.

    An engine may change it as it learns what it can carry.
    """

    keeps_ahead: bool | None = None
    """A replica takes only as many listeners as it can speak to without a gap. The others wait.

    Unset, that holds for a stage that reads aloud or gives the `audio` output, and has no `max_concurrency`.
    """

    reads_aloud: bool | None = None
    """Text arrives without Markdown's marks, fenced code and emoji.

    Unset, it does if this is the last stage to take text on the way to the `audio` output.
    """

    speculative: bool | None = None
    """It has no side effects, so a realtime session may start it in a pause, on a turn that may go on.

    Unset, that holds for a stage that only transcribes.
    """

    live_input: bool = False
    """In a realtime session it gets a turn's audio piece by piece, while the turn is spoken."""

    tensor_device: Any = None
    """A CUDA device, such as `"cuda"`, for the torch tensors in the inputs. Unset, they arrive on the CPU."""

    activity: str = ""
    """What `setup` is doing, for people who wait: the probes and `omnistage up` show it."""

    async def setup(self) -> None:
        """Load what is needed. The replica is ready once this returns."""

    def generate(self, request: Request) -> AsyncIterator[Chunk] | Iterator[Chunk]:
        """Yield the answer. An async generator runs on the worker's loop, a plain one in a thread."""
        raise NotImplementedError

    def can_resume(self, request: Request) -> bool:
        """Whether `generate` could go on from `request.resumed`, on another replica, if this one is lost."""
        return False

    async def check_health(self) -> None:
        """Raise if the engine can never serve again; the worker then exits and is restarted."""

    async def close(self) -> None:
        """Free what `setup` took. Also called when `setup` fails or is cancelled."""


def rpc(method: Method) -> Method:
    """Offer a method of an engine for control calls. Its arguments and its result are JSON values."""
    method.__dict__["offered_for_rpc"] = True
    return method
