"""Runs the visitors on shapes alone, so that whatever is claimed also lowers."""

from collections.abc import Callable, Sequence

from torch import fx

from xnnlower.backend.errors import Unsupported, warn_of_fault
from xnnlower.backend.frontend.emitter import Emitter
from xnnlower.backend.reading.calls import is_item, item_of, name_of
from xnnlower.backend.reading.constants import Constants


def attempt(node: fx.Node, action: Callable[[fx.Node], object]) -> Unsupported | None:
    """Why the action fails on the node, or None. A fault of ours costs the node, not the export."""
    try:
        action(node)
    except Unsupported as error:
        return error
    except Exception as error:
        warn_of_fault(f"{name_of(node)} stays outside the delegate", error)
        return Unsupported(f"xnnlower failed on it ({type(error).__name__}: {error})", "Please report this as a bug.")
    return None


def try_delegate(members: Sequence[fx.Node], constants: Constants) -> dict[fx.Node, Unsupported]:
    """The nodes that fail when these, in graph order, are one delegate."""
    inside = set(members)
    sources = (source for node in members for source in node.all_input_nodes)
    inputs = list(dict.fromkeys(source for source in sources if source not in inside and source not in constants))
    emitter = Emitter(constants, inputs)
    failures = {}
    for node in members:
        if is_item(node) and item_of(node)[0] in failures:
            emitter.add_input(node, len(inputs))
        elif error := attempt(node, emitter.emit):
            failures[node] = error
            # Its readers are tried as they will be without it.
            emitter.add_input(node, len(inputs))
    for node in members if not failures else ():
        if any(user not in inside for user in node.users) and (error := attempt(node, emitter.output)):
            failures[item_of(node)[0] if is_item(node) else node] = error
    return failures
