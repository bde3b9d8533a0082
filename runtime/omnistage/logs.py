"""How every omnistage process logs."""

import logging
import os


def configure_logging() -> None:
    """To stderr, at the level that `OMNISTAGE_LOG_LEVEL` names."""
    level = os.environ.get("OMNISTAGE_LOG_LEVEL", "info").upper()
    if level not in logging.getLevelNamesMapping():
        raise SystemExit(f"OMNISTAGE_LOG_LEVEL is debug, info, warning or error, not {level.lower()!r}")
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)  # or each file of a model gets a line
