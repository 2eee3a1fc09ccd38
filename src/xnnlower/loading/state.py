"""The buffers that a model writes to, and that its methods share."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import fx
from torch.export import ExportedProgram

from xnnlower.backend.reading.calls import is_item, target_of
from xnnlower.backend.reading.constants import stored_tensors
from xnnlower.support.errors import ToolError


def written_buffers(program: ExportedProgram) -> set[str]:
    """Those that a decomposed program returns, and those that any other changes in place, also through a view."""
    in_place = {name for node, name, _ in _buffers(program) if any(_writers(node))}
    return {*program.graph_signature.buffers_to_mutate.values(), *in_place}


def first_values(programs: Iterable[ExportedProgram], buffers: Collection[str]) -> dict[str, torch.Tensor]:
    used = [(name, x.detach()) for program in programs for _, name, x in _buffers(program) if name in buffers]
    return dict(reversed(used))


def _buffers(program: ExportedProgram) -> list[tuple[fx.Node, str, torch.Tensor]]:
    """Those that it uses. A method of another module may have an idle buffer of the same name."""
    buffers, written = set(program.graph_signature.buffers), program.graph_signature.buffers_to_mutate.values()
    return [(x, name, value) for x, name, value in stored_tensors(program) if name in (buffers if x.users else written)]


def _writers(value: fx.Node) -> Iterator[fx.Node]:
    for user in value.users:
        if is_item(user):
            yield from _writers(user)
        elif target := target_of(user):
            for given, argument in zip(user.args, target._schema.arguments, strict=False):
                if given is value and argument.alias_info:
                    yield from [user] if argument.alias_info.is_write else _writers(user)
        elif user.op == "call_function" and (body := _body_under_grad_mode(user)):
            for given, inner in zip(user.args[2:], body.graph.find_nodes(op="placeholder"), strict=True):
                yield from _writers(inner) if given is value else ()


def _body_under_grad_mode(node: fx.Node) -> fx.GraphModule | None:
    """torch.export wraps the code inside `with torch.no_grad()`."""
    if node.target is not torch.ops.higher_order.wrap_with_set_grad_enabled:
        return None
    return getattr(node.graph.owning_module, str(node.all_input_nodes[0].target))


def shared_buffers(programs: Mapping[str, ExportedProgram]) -> list[str]:
    """ExecuTorch shares state by name. Raises ToolError where that would part one tensor, or join two kinds."""
    written = {name for program in programs.values() for name in written_buffers(program)}
    holders: dict[str, list[tuple[str, torch.Tensor]]] = {}
    for method, program in programs.items():
        for _, name, tensor in _buffers(program):
            holders.setdefault(name, []).append((method, tensor))
    for name in sorted(written & holders.keys()):
        method, tensor = holders[name][0]
        for other_name, (other_method, other) in ((key, held) for key, each in holders.items() for held in each):
            if other_name == name and (other.shape, other.dtype) != (tensor.shape, tensor.dtype):
                raise ToolError(f"{method} and {other_method} have different buffers called {name}; rename one")
            if other_name != name and other_method != method and other.data_ptr() == tensor.data_ptr() != 0:
                raise ToolError(
                    f"one buffer is {name} in {method} and {other_name} in {other_method}, so they would not share "
                    "it; export both as methods of one module"
                )
    return [name for name in sorted(written) if len(holders.get(name, ())) > 1]
