"""What is known of a value. The partitioner leaves that on each node, for the delegate that gets it."""

import enum
import math
from typing import NamedTuple

import torch
from torch import fx

FACTS = "xnnlower_facts"  # The key in a node's meta.
FLOAT_MAX = torch.finfo(torch.float32).max


class Range(NamedTuple):
    """A bound of FLOAT_MAX means that nothing is known. An infinite one means that the model makes an infinity on
    purpose or by a division, logarithm or exponential. Overflow in a sum or product is not foreseen."""

    low: float = -FLOAT_MAX
    high: float = FLOAT_MAX
    may_be_nan: bool = False

    @staticmethod
    def of(values: torch.Tensor) -> "Range":
        low, high = torch.aminmax(values.nan_to_num(0, math.inf, -math.inf))
        return Range(low.item(), high.item(), bool(values.isnan().any()))

    @staticmethod
    def hull(*parts: "Range") -> "Range":
        lows, highs, nans = zip(*parts, strict=True)
        return Range(min(lows), max(highs), any(nans))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def may_be_infinite(self) -> bool:
        return self.peak == math.inf

    @property
    def is_finite(self) -> bool:
        return not (self.may_be_nan or self.may_be_infinite)

    @property
    def may_be_zero(self) -> bool:
        return self.low <= 0 <= self.high

    def rounded(self, dtype: torch.dtype) -> "Range":
        """Rounding keeps order, so the bounds are rounded as the values are. Denormals count as zero."""
        limits = torch.finfo(dtype)
        low, high = (
            0.0 if abs(x) < limits.tiny else x if abs(x) >= limits.max else torch.tensor(x, dtype=dtype).item()
            for x in map(float, self[:2])
        )
        return Range(low, high, self.may_be_nan)


ANYTHING = Range(-math.inf, math.inf, True)


class Need(enum.Flag):
    """What a value must keep. With none, any error will do that is small beside its largest element."""

    NONE = 0
    BITS = enum.auto()  # Eager's very bits, for a step function.
    TIES = enum.auto()  # Equal elements stay equal, for a sort. A sum of rounded terms breaks that.
    ZEROS = enum.auto()  # A blank region stays blank, for a norm, a root or a comparison.
    RELATIVE = enum.auto()  # Small elements keep their digits, for a logarithm or a division by them.
    ABSOLUTE = enum.auto()  # Large elements keep their fractions, for a sine or an exponential.
    SIGN = enum.auto()  # For a root or logarithm. Where it reads a difference, the last bit decides about NaN.
    CONFINED = enum.auto()  # An operand may hold NaN or infinity, which must reach no more elements than in eager.
    EXACT = BITS | TIES


class Facts(NamedTuple):
    range: Range = Range()
    needs: Need = Need.NONE
    keeps_float32: bool = False  # `precision="fp16"` leaves it alone.
    whole: bool = False  # Its integers are exact in float32.

    @property
    def exact(self) -> bool:
        """Whether it must be rounded no more than eager rounds it."""
        return bool(self.needs & Need.EXACT)


def facts_of(node: fx.Node) -> Facts:
    return node.meta.get(FACTS, Facts())
