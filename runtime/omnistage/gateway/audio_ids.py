"""An answer's `audio.id` holds its transcript, so that any gateway understands it and none stores it."""

import base64
import zlib

_PREFIX = "audio_"
_MAX_TRANSCRIPT_BYTES = 1 << 20
NEVER_EXPIRES = 2**31 - 1


def audio_id(transcript: str) -> str:
    return _PREFIX + base64.urlsafe_b64encode(zlib.compress(transcript.encode())).decode().rstrip("=")


def transcript_in(id_: str) -> str | None:
    if not id_.startswith(_PREFIX):
        return None
    try:
        inflater = zlib.decompressobj()
        packed = base64.urlsafe_b64decode(id_.removeprefix(_PREFIX) + "==")
        text = inflater.decompress(packed, _MAX_TRANSCRIPT_BYTES)
        return text.decode() if inflater.eof else None
    except (ValueError, zlib.error):
        return None
