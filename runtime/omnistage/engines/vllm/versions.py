"""The releases of vLLM that this engine is tested on."""

import logging
import re

logger = logging.getLogger(__name__)

OLDEST, NEWEST = (0, 30), (0, 32)


def check_version(version: str) -> str | None:
    """It may work all the same, so the stage goes on. If it then fails to start, the error says this too."""
    release = re.match(r"(\d+)\.(\d+)", version)
    if release and OLDEST <= (int(release[1]), int(release[2])) <= NEWEST:
        return None
    oldest, newest = (".".join(map(str, each)) for each in (OLDEST, NEWEST))
    logger.warning("%s", warning := f"this is vLLM {version}, and omnistage supports {oldest} to {newest}")
    return warning
