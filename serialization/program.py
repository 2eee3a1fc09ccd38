"""What a .pte file holds: methods, their values and instructions, and named data."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from xnnlower.serialization.graph import Shape

XNNPACK_BACKEND = "XnnpackBackend"
CONTEXT_SPEC = "xnnlower"  # The key of the compile spec that holds a delegate's target and options, as JSON.


class Dynamism(enum.IntEnum):
    STATIC = 0
    BOUNDED = 1
    UNBOUNDED = 2


@dataclass(frozen=True)
class Tensor:
    dtype: str  # As torch names it, such as "float32".
    sizes: Shape  # Upper bounds when the tensor is dynamic. The file does not say which axes vary.
    dim_order: tuple[int, ...]  # The axes from outermost to innermost in memory.
    dynamism: Dynamism
    data: memoryview | None = field(default=None, repr=False)  # A constant's bytes.
    external_key: str | None = None  # Where a .ptd file keeps a constant's bytes.
    shared_offset: int | None = field(default=None, repr=False)  # Its place in the memory that methods may share.
    buffer_name: str = field(default="", repr=False)  # That of a buffer which the model writes, if the file says.


@dataclass(frozen=True)
class OperatorList:
    """A list value, which only operators outside delegates take."""

    tensors: tuple[int, ...] = ()  # Indices into the method's values. Lists of numbers are not read.


ProgramValue = Tensor | OperatorList | bool | int | float | str | None


@dataclass(frozen=True)
class Delegate:
    backend: str
    blob: memoryview = field(repr=False)
    context: bytes = b""  # The compile spec CONTEXT_SPEC.


@dataclass(frozen=True)
class DelegateCall:
    delegate: Delegate
    arguments: tuple[int, ...]  # Indices into the method's values: inputs, then outputs.


@dataclass(frozen=True)
class KernelCall:
    operator: str  # Such as "aten::add.out".
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class ControlFlow:
    """A jump or a move, as `cond`, `map` and `scan` leave them."""

    arguments: tuple[int, ...]  # The value that it reads.


Instruction = DelegateCall | KernelCall | ControlFlow


@dataclass(frozen=True)
class Method:
    name: str
    values: tuple[ProgramValue, ...]
    inputs: tuple[int, ...]  # Indices into `values`.
    outputs: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    planned_bytes: int = 0  # Of the arenas for its tensors.

    @property
    def input_values(self) -> list[ProgramValue]:
        return [self.values[index] for index in self.inputs]

    @property
    def used_values(self) -> list[ProgramValue]:
        """Without those that nothing reads or writes, such as the buffers of a module's other methods."""
        indices = {*self.outputs, *(index for call in self.instructions for index in call.arguments)}
        indices.update(index for value in self.values if isinstance(value, OperatorList) for index in value.tensors)
        return [value for index, value in enumerate(self.values) if index in indices]

    @property
    def delegate_calls(self) -> list[DelegateCall]:
        return [call for call in self.instructions if isinstance(call, DelegateCall)]

    @property
    def operators(self) -> list[str]:
        """The operator of each call outside a delegate, in order."""
        return [call.operator for call in self.instructions if isinstance(call, KernelCall)]


@dataclass(frozen=True)
class Program:
    methods: Mapping[str, Method]
    named_data: Mapping[str, memoryview] = field(repr=False)
