"""What turn detection costs a gateway for each live connection: python -m benchmarks.models.turn_detection"""

from time import process_time

import psutil

from omnistage.gateway.realtime.audio.formats import Format
from omnistage.gateway.realtime.audio.turn_detection import InputBuffer, Stopped
from omnistage.gateway.realtime.settings import TurnDetection
from tests.gateway.realtime.talking import silence, speech

CONNECTIONS = 50
PIECE = len(silence(0.04))


def listen(pcm: bytes) -> InputBuffer:
    buffer = InputBuffer()
    buffer.configure(Format(), TurnDetection())
    changes = [each for at in range(0, len(pcm), PIECE) for each in buffer.append(pcm[at : at + PIECE])]
    assert sum(isinstance(change, Stopped) for change in changes) == 1
    return buffer


def main() -> None:
    pcm = silence(2) + speech() + silence(2)
    listen(pcm)
    memory, started = psutil.Process().memory_info().rss, process_time()
    buffers = [listen(pcm) for _ in range(CONNECTIONS)]
    share = (process_time() - started) / (len(buffers) * len(pcm) / len(silence(1)))
    size = (psutil.Process().memory_info().rss - memory) / len(buffers)
    print(f"each connection: {share:.2%} of a core, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
