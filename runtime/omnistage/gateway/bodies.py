"""Request bodies, from bytes to checked fields."""

import re
from typing import Any, TypeVar

from aiohttp import web
from msgspec import DecodeError, Struct, ValidationError, convert, json

from omnistage.gateway.errors import invalid
from omnistage.routing.failure import Failure

MAX_BODY_BYTES = 64 << 20
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 1_000_000

Body = TypeVar("Body", bound=Struct)


def check_length(request: web.Request) -> None:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large()


def too_large() -> Failure:
    return Failure(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", code="body_too_large")


async def read_json(request: web.Request) -> dict[str, Any]:
    check_length(request)
    return decode_json(await request.read())


def decode_json(content: bytes) -> dict[str, Any]:
    # Decoded, a value takes some fifty times the two bytes that can spell it.
    if len(content) > MAX_JSON_VALUES and content.count(b",") > MAX_JSON_VALUES:
        raise invalid(None, f"the body has more than {MAX_JSON_VALUES:,} values")
    try:
        body = json.decode(content.removeprefix(b"\xef\xbb\xbf"))
    except (DecodeError, UnicodeDecodeError) as error:
        raise invalid(None, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(body, dict):
        raise invalid(None, "the body must be a JSON object")
    level: list[Any] = [body]
    for _ in range(MAX_JSON_DEPTH):
        values = (value for item in level for value in (item.values() if type(item) is dict else item))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return body
    raise _too_deep()


def parse(fields: dict[str, Any], shape: type[Body], *, from_form: bool = False) -> Body:
    """A null is a field left unset. An unknown field is refused by name."""
    try:
        return convert({k: v for k, v in fields.items() if v is not None}, shape, strict=not from_form)
    except ValidationError as error:
        message, _, path = str(error).partition(" - at `")
        steps = re.findall(r"\$\.(.*)`", path)
        if found := re.match(r"Object (contains unknown|missing required) field `(.*)`", message, re.DOTALL):
            name = ".".join([*steps, found[2][:80]])
            if found[1] == "contains unknown":
                raise invalid(name, "this parameter is not supported", "unsupported_parameter") from None
            raise invalid(name, "this parameter is required", "missing_required_parameter") from None
        raise invalid(steps[0] if steps else None, message[:200], "invalid_value") from None


def _too_deep() -> Failure:
    return invalid(None, f"the body is nested deeper than {MAX_JSON_DEPTH} levels")
