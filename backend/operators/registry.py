"""Op configs: for each operator, its constraints and the visitor that emits it."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch._ops import OpOverload

from xnnlower.backend.reading.calls import arguments_of, is_item, item_of, target_of
from xnnlower.backend.reading.constants import Constants

aten = torch.ops.aten


class Trait(enum.Flag):
    NONE = 0
    PRESERVED = enum.auto()  # Kept from being decomposed, where ExecuTorch allows that.
    HAS_KERNEL = enum.auto()  # Preserved even if it is declined, since the runtime's kernel beats its decomposition.
    MOVES = enum.auto()  # Only rearranges or repeats elements, so it also takes bools and keeps weights quantized.
    VIEW = enum.auto()  # Leaves the elements in their order. A delegate of these alone would only pass data through.
    LIGHT = enum.auto()  # Best computed in the delegate that reads its result.
    BOOL_RESULT = enum.auto()
    INDEX_RESULT = enum.auto()  # Its last result holds indices.
    READS_INTEGERS = enum.auto()  # Takes any int32 operand, which eager would round to float too.
    QUANTIZATION = enum.auto()  # Sees integer operands as they are stored, and checks their types itself.
    NATIVE_HALF = enum.auto()  # Runs in float16 in a float16 model. The others run in float32.
    BROADCASTS = enum.auto()  # Elementwise: not folded where constant operands would make a much larger result.
    WEIGHTED = enum.auto()  # A linear or a convolution.
    CLAMPS = enum.auto()
    FOLDS_IN_HALF = enum.auto()  # Joins the float16 layer before it if it can, and else runs in float32.
    ACCUMULATES = enum.auto()  # Its layers count or place things, so `precision="fp16"` leaves them alone.
    # What an operator does to values follows from the nodes that it emits. These say what the nodes can't show.
    EXACT = enum.auto()  # Where eager's result needs no rounding, as 6 / 3 does, ours is the same.
    ON_INTEGERS = enum.auto()  # Exact, and gives for integers what it gives for the same floats.
    SELECTS = enum.auto()  # Each element of its result is one of its operands'.
    NOISY = enum.auto()  # No two kernels agree on its last bit.
    FRESH = enum.auto()  # Its result takes values that the model spells out, however noisy its operand is.
    STEP = enum.auto()  # It jumps, or is steep at the edge of its domain.
    TAME = enum.auto()  # It keeps finite operands finite, short of overflow, and magnifies no error.


PICKS = Trait.MOVES | Trait.SELECTS | Trait.INDEX_RESULT
INTEGRAL = PICKS | Trait.ON_INTEGERS


@dataclasses.dataclass(frozen=True)
class Call:
    """What a constraint sees of a node."""

    node: fx.Node
    constants: Constants

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return arguments_of(self.node)

    def is_constant(self, name: str) -> bool:
        return self.arguments[name] in self.constants


@dataclasses.dataclass(frozen=True)
class Constraint:
    requirement: str  # For the table of operators.
    holds: Callable[[Call], bool]
    reason: str
    advice: str = ""


@dataclasses.dataclass(frozen=True)
class OpConfig:
    """The visitor's parameters name the arguments that it reads; any other must be `ignored` or at its default.

    It may also ask for `out`, the result's shape and dtype, `dtypes`, those of its tensor arguments, `used`,
    the positions of the results that are read, `exact`, whether it must round no more than eager does, and `finite`,
    whether no NaN or infinity can reach it.
    """

    visitor: Callable[..., Any]
    traits: Trait = Trait.NONE
    constraints: Sequence[Constraint] = ()
    ignored: Sequence[str] = ()
    limits: str = ""  # What the builder refuses while it emits, for the table of operators.
    dynamic_sizes: Sequence[str] = ()  # The arguments that may be sizes which vary.
    takes_constants: Callable[[Call], bool] = lambda call: False  # Whether to visit a call that torch could compute.
    exact_if: Callable[[Call], bool] = lambda call: False  # For an operator that is not always EXACT.
    rises_as: Callable[[torch.Tensor], torch.Tensor] | None = None  # Gives bounds, where its nodes give loose ones.

    @functools.cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.visitor).parameters)


CONFIGS: dict[OpOverload, OpConfig] = {}
Visitor = TypeVar("Visitor", bound=Callable[..., Any])


def lowers(*targets: OpOverload, **fields: Any) -> Callable[[Visitor], Visitor]:
    def register(visitor: Visitor) -> Visitor:
        CONFIGS.update(dict.fromkeys(targets, OpConfig(visitor, **fields)))
        return visitor

    return register


def config_of(node: fx.Node) -> OpConfig | None:
    target = target_of(node)
    return None if target is None else CONFIGS.get(target)


def has_trait(node: fx.Node, trait: Trait) -> bool:
    config = config_of(item_of(node)[0] if is_item(node) else node)
    return config is not None and bool(trait & config.traits)


def uses_first_result_only(node: fx.Node) -> bool:
    return all(is_item(user) and (item_of(user)[1] == 0 or not user.users) for user in node.users)


STATISTICS_UNUSED = Constraint(
    "the saved statistics are not used", lambda call: uses_first_result_only(call.node), "its saved statistics are used"
)
