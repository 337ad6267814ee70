from pathlib import Path


class InputError(ValueError):
    """Input that cannot be used. The message is one line, for the user, and names the cause.

    `reason` is the label under which it is counted, and `path` the file at fault. Where one is not given,
    whoever catches the error knows it.
    """

    def __init__(self, message: str, reason: str = "", path: Path | None = None) -> None:
        super().__init__(message)
        self.reason, self.path = reason, path
