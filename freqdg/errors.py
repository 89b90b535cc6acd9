import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def printable(text: str) -> str:
    """With control characters spelt out, so that a name cannot steer the terminal. Line breaks stay."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class UserError(ValueError):
    """Something in the user's data, settings or run folder needs their attention. The message says what."""


class BackendError(RuntimeError):
    """The back end that a call needs cannot serve it."""


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, CUDA's libraries and Pillow's decoders say so only in words."""
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(sign in str(error).lower() for sign in signs)


def explanation(error: Exception) -> str:
    """What to tell the user. An error that is not theirs to mend is raised again, for its traceback."""
    if not isinstance(error, UserError) and is_out_of_memory(error):
        return "out of memory. Free some, or use a smaller batch size or image size, or fewer jobs"
    if isinstance(error, (UserError, BackendError, OSError)):
        return printable(str(error))
    raise error


@contextmanager
def blamed_on(cause: str) -> Iterator[None]:
    """For library code that fails in many ways on the user's files or settings: the hub, unpickling, a backbone."""
    try:
        yield
    except (UserError, BackendError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{cause}: {textwrap.shorten(str(error) or type(error).__name__, 400)}") from error
