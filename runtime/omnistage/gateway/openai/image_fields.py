"""What a client may ask of a picture, in a chat or at the route for images."""

from typing import Annotated

from msgspec import Meta

from omnistage.gateway.server.errors import invalid

MAX_SIDE = 8192

Side = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
Size = Annotated[str, Meta(pattern=r"^(auto|[1-9][0-9]{0,3}x[1-9][0-9]{0,3})$", description="WIDTHxHEIGHT")]
Steps = Annotated[int, Meta(ge=1, le=1000)]
Guidance = Annotated[float, Meta(ge=0, le=1000)]


def size_from(size: str | None, width: int | None = None, height: int | None = None) -> str | None:
    if width or height:
        if size or not (width and height):
            raise invalid("width", "give both `width` and `height`, or `size`")
        return f"{width}x{height}"
    if size is None or size.strip() == "auto":
        return None
    if max(map(int, size.split("x"))) > MAX_SIDE:
        raise invalid("size", f"neither side may be over {MAX_SIDE} pixels")
    return size.strip()
