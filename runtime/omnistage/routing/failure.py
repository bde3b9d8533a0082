"""Why a request was not answered."""


class Failure(Exception):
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
        super().__init__(f"stage {stage!r}: {message}" if stage else message)
        self.status, self.stage, self.param, self.code = status, stage, param, code
