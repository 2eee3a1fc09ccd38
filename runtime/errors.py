"""What can go wrong in the runtime, besides a damaged file (FormatError) and a lack of memory (MemoryError)."""

from xnnlower.serialization.errors import FormatError


class InputError(ValueError):
    """A call's inputs don't match the model in count, dtype or shape."""


class NotDelegatedError(FormatError):
    """A method needs more than XNNPACK delegates, so only ExecuTorch's own runtime can run it."""


class LibraryError(RuntimeError):
    """The XNNPACK library is missing or does not work on this machine."""
