"""A pretrained model between its preparation and its decoding, ready to be traced."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.export import Dim

from xnnlower.hub.tasks.forms import Form
from xnnlower.hub.tasks.inputs import Given
from xnnlower.judging.answers import Answer

# Every method keeps its own steps in submodules of these names, where quantizing leaves them alone.
EXACT_MODULES = ("preparation", "decoding")


@dataclasses.dataclass(frozen=True)
class Method:
    module: nn.Module
    sizes: tuple[Any, ...]  # The dynamic axes of each argument, as torch.export takes them.


@dataclasses.dataclass(frozen=True)
class Wrapped:
    form: Form
    model: Any  # transformers' own.
    methods: Mapping[str, Method]
    reference: Callable[[Given], Answer]  # What transformers answers.
    tokenizer: Any = None  # The `tokenizers` library's.
    notes: list[str] = dataclasses.field(default_factory=list)


class Function(nn.Module):
    """Gives a function's operators a module's name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def varying_axes(form: Form) -> dict[int, Any]:
    """Those of the first input."""
    bounds = enumerate(zip(form.min_shape, form.max_shape, strict=True))
    return {axis: Dim.DYNAMIC(min=least, max=most) for axis, (least, most) in bounds if least < most}
