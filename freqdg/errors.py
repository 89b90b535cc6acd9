class UserError(ValueError):
    """Something in the user's data, settings or run folder needs their attention. The message says what."""


class BackendError(RuntimeError):
    """The back end that a call needs cannot serve it."""
