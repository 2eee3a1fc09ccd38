"""Groups claimed nodes into the fewest delegates that leave the graph acyclic."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import fx

from xnnlower.backend.ir.sizes import is_size
from xnnlower.backend.operators.registry import Trait, has_trait
from xnnlower.backend.reading.calls import is_item, tensors_of, value_of
from xnnlower.backend.reading.constants import Constants

# Node -> delegate. Delegates can run in the order of their numbers.
Assignment = dict[fx.Node, int]


def by_stage(nodes: Sequence[fx.Node], claimed: Collection[fx.Node]) -> Assignment:
    """Each node joins the first delegate that can have its inputs.

    A path that leaves the delegates must enter a later one, so no grouping has fewer than this one.
    """
    ready: dict[fx.Node, int] = {}
    for node in nodes:
        leaves = node not in claimed
        ready[node] = max((ready[x] + (leaves and x in claimed) for x in node.all_input_nodes), default=0)
    stages = {node: ready[node] for node in nodes if node in claimed}
    for node in reversed(nodes):
        if node in stages and not is_item(node) and has_trait(node, Trait.LIGHT):
            readers = _readers(node)
            if readers and all(reader in stages for reader in readers):
                stages.update(dict.fromkeys(_with_items(node), min(stages[reader] for reader in readers)))
    return stages


def by_operator(nodes: Sequence[fx.Node], claimed: Collection[fx.Node]) -> Assignment:
    """One delegate for each operator, with the quantization around it and the clamp after a linear or convolution."""
    groups: Assignment = {}
    for number, node in enumerate(nodes):
        if node in claimed:
            producer = node.all_input_nodes[0] if node.all_input_nodes else None
            groups[node] = groups[producer] if producer in groups and _finishes(node, producer) else number
    for node in reversed(nodes):
        if (
            node in groups
            and not is_item(node)
            and has_trait(node, Trait.QUANTIZATION)
            and has_trait(node, Trait.LIGHT)
        ):
            owners = {groups.get(reader) for reader in _readers(node)}
            if len(owners) == 1 and (owner := owners.pop()) is not None:
                groups.update(dict.fromkeys(_with_items(node), owner))
    return groups


def _finishes(node: fx.Node, producer: fx.Node) -> bool:
    if is_item(node):
        return True
    quantizes = has_trait(node, Trait.QUANTIZATION) and not has_trait(node, Trait.LIGHT)
    clamps = has_trait(producer, Trait.WEIGHTED) and has_trait(node, Trait.CLAMPS)
    return len(producer.users) == 1 and (quantizes or clamps)


def _with_items(node: fx.Node) -> list[fx.Node]:
    return [node, *filter(is_item, node.users)]


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for part in _with_items(node) for user in part.users if not is_item(user)]


def idle_nodes(assignment: Assignment) -> list[fx.Node]:
    """Nodes that do no work worth a delegate: views and mask logic, cut off from any other delegated node.

    They stay where they only feed the program's outputs from a delegate that exists anyway.
    """
    busy_delegates = {number for node, number in assignment.items() if not is_idle(node)}
    idle = []
    for component in _components(assignment):
        if all(map(is_idle, component)):
            feeds_outside = any(user not in assignment and user.op != "output" for n in component for user in n.users)
            if feeds_outside or assignment[component[0]] not in busy_delegates:
                idle += component
    return idle


def is_idle(node: fx.Node) -> bool:
    tensors = [tensor for part in (node, *node.all_input_nodes) for tensor in tensors_of(part)]
    is_mask_logic = not any(tensor.is_floating_point() for tensor in tensors) and not has_trait(
        node, Trait.QUANTIZATION
    )
    return has_trait(node, Trait.VIEW) or is_mask_logic


def _components(assignment: Assignment) -> Iterable[list[fx.Node]]:
    seen: set[fx.Node] = set()
    for start in assignment:
        if start not in seen:
            component = [start]
            seen.add(start)
            for node in component:
                for other in (*node.all_input_nodes, *node.users):
                    if other not in seen and assignment.get(other) == assignment[start]:
                        seen.add(other)
                        component.append(other)
            yield component


def with_constants(
    nodes: Sequence[fx.Node], assignment: Assignment, constants: Constants, refused: Collection[fx.Node]
) -> Assignment:
    """The assignment with the constants and sizes that each delegate can keep to itself."""
    result = dict(assignment)
    for node in reversed(nodes):
        if (
            node in refused
            or is_item(node)
            or not (node in constants or (is_size(value_of(node)) and node.op != "placeholder"))
        ):
            continue
        readers = _readers(node)
        owners = {result.get(reader) for reader in readers}
        inside = sorted(owner for owner in owners if owner is not None)
        if inside and (len(owners) == 1 or _can_be_shared(node, owners)):
            result.update(dict.fromkeys(_with_items(node), inside[0]))
    return result


def _can_be_shared(node: fx.Node, owners: Collection[int | None]) -> bool:
    if node.op == "placeholder":
        # ExecuTorch copies a weight for each reader, except for one that takes it in a list.
        return all(any(node is argument for argument in (*user.args, *user.kwargs.values())) for user in node.users)
    # The first delegate folds it and hands it on to the others.
    value = value_of(node)
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and None not in owners and not has_trait(node, Trait.QUANTIZATION)
