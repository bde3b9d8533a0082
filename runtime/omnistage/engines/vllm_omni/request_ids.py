"""vLLM-Omni builds request ids and connector keys around the id that it is given."""

import os
import re
from base64 import urlsafe_b64encode

_OMNI_REQUEST_ID = re.compile(r"ticket[0-9a-f]{32}|duplex-s\.[\w-]{52}")
"""A conductor and its stages, which may be of different releases, agree on these forms."""


def new_omni_request_id() -> str:
    return f"ticket{os.urandom(16).hex()}"


def omni_request_id_of_session(session_id: str) -> str:
    """How the ids of all of a full-duplex session's requests begin."""
    return f"duplex-s.{urlsafe_b64encode(session_id.encode()).decode()}"


def omni_request_id_in(name: str) -> str:
    """Empty if there is none. The last, since a client may have chosen what comes before it."""
    found = _OMNI_REQUEST_ID.findall(name)
    return found[-1] if found else ""
