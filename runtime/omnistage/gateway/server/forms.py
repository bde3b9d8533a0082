"""A multipart form, as its files and its other fields."""

from typing import Any

from aiohttp import web

from omnistage.gateway.server.bodies import decode_json, read_form
from omnistage.gateway.server.budget import CLAIM
from omnistage.gateway.server.errors import invalid
from omnistage.routing.failure import Failure

JSON_FIELDS = ("metadata", "stage_params", "sampling_params_list", "speaker_embedding")
"""A form has only strings, so these hold JSON."""
_LISTS = ("timestamp_granularities", "url")
_OTHER_FILES = ("mask", "mask_image", "reference_image")
_MAX_FIELD_BYTES = 1 << 20


async def read_fields(request: web.Request, file: str, most: int = 1) -> tuple[list[bytes], dict[str, Any]]:
    """The files in the field of that name, and the other fields."""
    files, claim = [], request[CLAIM]
    fields: dict[str, Any] = {}
    for key, content in await read_form(request):
        if (name := key.removesuffix("[]")) == file:
            files.append(content)
        elif name in _OTHER_FILES:
            fields[name] = True  # for the route to refuse by name
        elif len(content) > _MAX_FIELD_BYTES:
            raise invalid(name[:80], f"is larger than {_MAX_FIELD_BYTES >> 20} MiB")
        elif content:
            claim.take(4 * len(content))
            value = await _value(request, name, content)
            fields[name] = [*fields.get(name, ()), value] if name in _LISTS else value
    if len(files) > most:
        raise invalid(file, "send one file a request" if most == 1 else f"send {most} files at most")
    return files, fields


async def _value(request: web.Request, name: str, content: bytes) -> Any:
    try:
        if name in JSON_FIELDS:
            return (await decode_json(b'{"":%b}' % content, request[CLAIM]))[""]
        return content.decode()
    except UnicodeDecodeError:
        raise invalid(name[:80], "must be UTF-8") from None
    except Failure as failure:
        raise (invalid(name, "must be JSON, in a form") if failure.status == 400 else failure) from None


def missing(name: str) -> Failure:
    return invalid(name, "this parameter is required", "missing_required_parameter")
