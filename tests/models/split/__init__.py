"""Split models behind a gateway. A package, so that it ends before the voice pipeline takes its memory."""
