"""Why a request was not answered."""

import logging

from omnistage.engine import RequestError, StageError
from omnistage.spec.base import stage_of

logger = logging.getLogger(__name__)


class Failure(Exception):
    may_start_over = False

    def __init__(
        self,
        status: int,
        message: str,
        *,
        stage: str | None = None,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        """`status` is HTTP's number for the kind of fault."""
        stage = stage and stage_of(stage)
        super().__init__(f"stage {stage!r}: {message}" if stage else message)
        self.status, self.stage, self.param, self.code = status, stage, param, code


def as_engine_error(failure: Failure) -> RequestError | StageError:
    """For the stage that asked for the work."""
    if failure.status < 500:
        return RequestError(str(failure), status=failure.status, param=failure.param, code=failure.code)
    error = StageError(str(failure), stage=failure.stage or "", status=failure.status, code=failure.code)
    error.may_start_over = failure.may_start_over
    return error


def stage_failure(status: int, stage: str, doing: str, cause: str, request: str | None = None) -> Failure:
    """The cause is an exception's text, which can hold a password, so only the log gets it."""
    logger.error("stage %r failed %s: %s", stage, doing, cause, extra={"fields": {"request": request}})
    return Failure(status, f"it failed {doing}; the logs say why", stage=stage, code="stage_failed")
