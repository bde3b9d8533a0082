"""What is known of a pipeline beyond its own document."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Surroundings:
    folder: Path
    config_maps: Mapping[str, Any]
    """Those in its file."""
    is_for_cluster: bool
