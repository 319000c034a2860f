"""Errors whose message is written for the user."""


class PflashError(Exception):
    """The base of every error that pflash raises on purpose."""


class SettingsError(PflashError):
    """A flag or variable has a value that is not allowed."""


class ModelError(PflashError):
    """A model is missing, damaged or not supported, or has no device to run on."""


class RequestError(PflashError):
    """A request is malformed."""


class ContextOverflowError(RequestError):
    """A prompt does not fit. The counts are 0 if they are not known."""

    def __init__(self, message: str, prompt_tokens: int = 0, most_tokens: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens, self.most_tokens = prompt_tokens, most_tokens


class CompressionError(PflashError):
    """Scoring or selection failed. `reason` is a short code for programs."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"compression failed ({reason}): {message}")
        self.reason = reason
