from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from omnistage.gateway.media_in import decode_audio, decode_image, decode_video
from tests.gateway.media import film, picture, tone

FILES = [
    (decode_audio, tone(seconds=0.1)),
    (decode_audio, tone("flac", "flac", seconds=0.1)),
    (decode_audio, tone("webm", "libopus", 48_000, seconds=0.1)),
    (decode_image, picture(8, 8, "bmp", "bgr24")),
    (decode_image, picture(16, 8, "mjpeg", "yuvj420p")),
    (decode_video, film(16, 16, 1)),
]


def damaged(file):
    edits = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 255)), max_size=4).map(dict)
    return st.builds(
        lambda edit, end: bytes(edit.get(*each) for each in enumerate(file))[:end],
        edits,
        st.none() | st.integers(0, len(file)),
    )


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_file_with_a_damaged_header_is_decoded_or_refused(data):
    decode, file = data.draw(st.sampled_from(FILES))
    with suppress(ValueError):
        decode(data.draw(damaged(file)))
