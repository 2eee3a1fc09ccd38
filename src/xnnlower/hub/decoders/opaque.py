"""Functions that a trace sees as one node each, so that a file can compute them in a way of its own."""

from collections.abc import Callable
from typing import Any

import torch

# By operator, the function that takes its place once the trace is made.
FUNCTIONS: dict[Any, Callable[..., torch.Tensor]] = {}


def opaque(function: Callable[..., torch.Tensor], shape: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """`shape` gives that of the result from the function's arguments."""
    operator = torch.library.custom_op(f"xnnlower::{function.__name__}", function, mutates_args=())
    operator.register_fake(lambda *arguments: arguments[0].new_empty(shape(*arguments)))
    FUNCTIONS[getattr(torch.ops.xnnlower, function.__name__).default] = function
    return lambda *arguments: (operator if torch.compiler.is_exporting() else function)(*arguments)
