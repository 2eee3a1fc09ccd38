"""Runs a fully delegated .pte through XNNPACK's C API, on numpy arrays. Imports neither torch nor ExecuTorch."""

from xnnlower.runtime.errors import InputError, LibraryError, NotDelegatedError
from xnnlower.runtime.model import Model, load
from xnnlower.runtime.profiler import OperatorProfile, profile

__all__ = ["InputError", "LibraryError", "Model", "NotDelegatedError", "OperatorProfile", "load", "profile"]
