"""Turns complex arithmetic into real arithmetic on pairs of tensors.

ExecuTorch's checks reject most complex operators, and its runtime has no kernel that makes a complex tensor from real
ones. A node is rewritten only if all its readers are, so no pair ever has to be joined.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import arguments_of, is_item, operator_of, target_of, tensors_of, value_of
from xnnlower.partitioner.planning import Policy
from xnnlower.partitioner.respelling import fourier
from xnnlower.partitioner.respelling.fourier import Parts

# By how their names begin. torch spells them with operators that have a rule here.
DECOMPOSED = ("fft_", "stft", "pad", "where", "masked_fill", "fill", "zero", "ones", "new_")

_SINGLE = (torch.complex64, torch.float32)
# These only move, repeat or add up the elements of their first operand.
_ON_EACH_PART = """
alias chunk clone contiguous cumsum detach expand flatten flip index index_select lift_fresh_copy mT mean movedim narrow
neg permute repeat reshape roll select slice split split_with_sizes squeeze sum t transpose unbind unflatten unfold
unsqueeze view _unsafe_view zeros_like reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
"""
# The same, for all their float and complex operands.
_ON_ALL_OPERANDS = "cat copy select_scatter slice_scatter stack where"


def is_needed(program: ExportedProgram, policy: Policy) -> bool:
    return any(_touches_complex(node) or operator_of(node) == "stft" for node in program.graph.nodes)


def edit(program: ExportedProgram, policy: Policy) -> bool:
    """Makes the nodes call their rules, which the next tracing turns into operators."""
    chosen: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        is_complex = any(tensor.is_complex() for tensor in tensors_of(node))
        if _touches_complex(node) and _has_rule(node) and (not is_complex or chosen.issuperset(node.users)):
            chosen.add(node)
    for node in chosen:
        if not is_item(node):
            node.args, node.target = (target_of(node), *node.args), _in_parts
    program.graph_module.recompile()
    return bool(chosen)


def _touches_complex(node: fx.Node) -> bool:
    tensors = (tensor for part in (node, *node.all_input_nodes) for tensor in tensors_of(part))
    return node.op == "call_function" and any(tensor.is_complex() for tensor in tensors)


def _has_rule(node: fx.Node) -> bool:
    tensors = (tensor for part in (node, *node.all_input_nodes) for tensor in tensors_of(part))
    if any(x.dtype not in _SINGLE for x in tensors if x.is_complex() or x.is_floating_point()):
        return False
    if is_item(node) or (name := operator_of(node)) not in _RULES:
        return is_item(node)
    given = arguments_of(node)
    if name.startswith("_fft_"):
        if not given["dim"]:
            return False
        lengths = [value_of(given["x"]).shape[axis] for axis in given["dim"]]
        lengths[-1] = given.get("last_dim_size", lengths[-1])
        return given.get("onesided", False) or all(map(fourier.can_transform, lengths))
    if name == "istft":
        bins = value_of(given["x"]).shape[-2]
        return not given["return_complex"] and bins == given["n_fft"] // 2 + 1 and fourier.can_transform(given["n_fft"])
    if name == "einsum":
        return len(given["tensors"]) == 2
    if name == "pow":
        return isinstance(given["exponent"], int | float) and given["exponent"] == 2
    if name in (*_CASTS, *_FILLS, "_assert_tensor_metadata"):
        return "other" not in given
    if _RULES[name] is _on_all_operands:
        values = [*given.get("tensors", ()), *(given[key] for key in ("x", "other", "src") if key in given)]
        are_tensors = all(isinstance(x, fx.Node) for x in values)
        return are_tensors and value_of(node).is_complex() and all(value_of(x).dtype in _SINGLE for x in values)
    plain = {"alpha": 1, "rounding_mode": None, "dtype": None}
    reinterprets = name == "view" and "size" not in given
    return not reinterprets and all(given.get(key, value) == value for key, value in plain.items())


def _in_parts(target: Any, *args: Any, **kwargs: Any) -> Any:
    """`target` of operands that may be pairs. A complex result is a pair."""

    def split(operand: Any) -> Any:
        if isinstance(operand, list):
            return list(map(split, operand))
        return Parts.of(operand) if isinstance(operand, torch.Tensor) and operand.is_complex() else operand

    return _RULES[target._opname](target, *map(split, args), **kwargs)


def _on_each_part(target: Any, x: Parts, *args: Any, **kwargs: Any) -> Any:
    real, imag = (target(part, *args, **kwargs) for part in x)
    return Parts(real, imag) if isinstance(real, torch.Tensor) else list(map(Parts, real, imag))


def _on_all_operands(target: Any, *args: Any, **kwargs: Any) -> Parts:
    def pick(operand: Any, index: int) -> Any:
        if isinstance(operand, list):
            return [pick(item, index) for item in operand]
        is_value = isinstance(operand, Parts) or (isinstance(operand, torch.Tensor) and operand.is_floating_point())
        return Parts.of(operand)[index] if is_value else operand

    return Parts(*(target(*(pick(operand, index) for operand in args), **kwargs) for index in range(2)))


def _pair(x: Any) -> tuple[Any, Any]:
    """Of a tensor or a number. None is an imaginary part of zero."""
    return (x.real, x.imag) if isinstance(x, Parts | complex) else (x, None)


def _product(multiply: Callable[[Any, Any], Any], x: Any, y: Any) -> Parts:
    (a, b), (c, d) = _pair(x), _pair(y)
    if b is None or d is None:
        return Parts(multiply(a, c), multiply(a, d) if b is None else multiply(b, c))
    return Parts(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _sum(x: Any, y: Any, sign: Callable[[Any, Any], Any]) -> Parts:
    (a, b), (c, d) = _pair(x), _pair(y)
    real = sign(a, c)
    imag = b if d is None else sign(0 if b is None else b, d)
    return Parts(real, imag.expand_as(real) if isinstance(imag, torch.Tensor) else torch.full_like(real, imag))


def _quotient(x: Any, y: Any) -> Parts:
    c, d = _pair(y)
    if d is None:
        return Parts(x.real / c, x.imag / c)
    norm = c * c + d * d
    return _product(operator.mul, x, Parts(c / norm, -d / norm))


def _polar(size: torch.Tensor, angle: torch.Tensor) -> Parts:
    return Parts(size * angle.cos(), size * angle.sin())


def _cast(target: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = next((given for given in (*args, *kwargs.values()) if isinstance(given, torch.dtype)), torch.complex64)
    if dtype.is_complex:
        return Parts.of(x)
    return (x.real != 0) | (x.imag != 0) if dtype == torch.bool else x.real.to(dtype)


def _filled(target: Any, like: Any, value: Any, **_: Any) -> Parts:
    """`like` is a size or a tensor."""
    like = like.real if isinstance(like, Parts) else like
    return Parts(*(target(like, part, dtype=torch.float32) for part in (value.real, value.imag)))


def _padded(target: Any, x: Parts, pad: list[int], value: Any = 0) -> Parts:
    return Parts(target(x.real, pad, value.real), target(x.imag, pad, value.imag))


def _magnitude(x: Parts) -> torch.Tensor:
    return (x.real.square() + x.imag.square()).sqrt()


def _direction(x: Parts) -> Parts:
    size = _magnitude(x)
    return _quotient(x, torch.where(size == 0, 1, size))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda target, *args, **kwargs: function(*args, **kwargs)


_CASTS = ("_to_copy", "to")
_FILLS = ("zeros", "full", "full_like", "scalar_tensor")
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ON_EACH_PART.split(), _on_each_part),
    **dict.fromkeys(_ON_ALL_OPERANDS.split(), _on_all_operands),
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(["bmm", "matmul", "mm"], _plain(lambda x, y: _product(operator.matmul, x, y))),
    **dict.fromkeys(["_conj", "conj", "_conj_physical", "conj_physical"], _plain(lambda x: Parts(x.real, -x.imag))),
    "mul": _plain(lambda x, y: _product(operator.mul, x, y)),
    "einsum": _plain(lambda equation, pair, **_: _product(lambda a, b: torch.einsum(equation, a, b), *pair)),
    "add": _plain(lambda x, y, alpha=1: _sum(x, y, operator.add)),
    "sub": _plain(lambda x, y, alpha=1: _sum(x, y, operator.sub)),
    "rsub": _plain(lambda x, y, alpha=1: _sum(y, x, operator.sub)),
    "div": _plain(lambda x, y, **_: _quotient(x, y)),
    "reciprocal": _plain(lambda x: _quotient(1.0, x)),
    "pow": _plain(lambda x, _: x.times(x)),
    "exp": _plain(lambda x: _polar(x.real.exp(), x.imag)),
    "abs": _plain(_magnitude),
    "sgn": _plain(_direction),
    "angle": _plain(lambda x: torch.atan2(x.imag, x.real)),
    "real": _plain(lambda x: x.real),
    "imag": _plain(lambda x: x.imag),
    "zeros": _plain(lambda size, **_: Parts.of(torch.zeros(size))),
    "scalar_tensor": _plain(lambda value, **_: Parts(*map(torch.scalar_tensor, (value.real, value.imag)))),
    "full": _filled,
    "full_like": _filled,
    "constant_pad_nd": _padded,
    "resolve_conj": _plain(lambda x: x),
    "polar": _plain(_polar),
    "complex": _plain(lambda real, imag: Parts(*torch.broadcast_tensors(real, imag))),
    "view_as_complex": _plain(lambda x: Parts(*x.unbind(-1))),
    "view_as_real": _plain(lambda x: torch.stack(tuple(x), -1)),
    "sym_size": _plain(lambda x, dim: x.real.shape[dim]),
    "_assert_tensor_metadata": _plain(lambda *_, **__: None),
    "_fft_r2c": _plain(fourier.real_to_complex),
    "_fft_c2c": _plain(fourier.complex_to_complex),
    "_fft_c2r": _plain(fourier.complex_to_real),
    "istft": _plain(fourier.istft),
}
