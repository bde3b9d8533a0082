"""Files as clients send them."""

import base64
import io

import av
import numpy as np


def tone(container="wav", codec="pcm_s16le", rate=16_000, layout="mono", hertz=440, seconds=1.0):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        wave = (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)).astype("f4")
        packed = np.repeat(wave, stream.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def picture(width, height, codec="png", pixels="rgb24"):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt = width, height, pixels
    encoder.time_base = 1
    frame = av.VideoFrame.from_ndarray(np.full((height, width, 3), 200, np.uint8), format="rgb24")
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))


def film(width, height, seconds, fps=4):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("mpeg4", rate=fps, width=width, height=height)
        for number in range(seconds * fps):
            shade = np.full((height, width, 3), 255 * number // (seconds * fps), np.uint8)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(shade, format="rgb24")))
        output.mux(stream.encode(None))
    return file.getvalue()


def audio_part(file, format="wav"):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": format}}


def image_part(file):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file).decode()}"},
    }
