"""The table that ends docs/operators.md. `make docs` writes it afresh."""

import collections

from xnnlower.backend.operators.registry import CONFIGS, Trait


def markdown() -> str:
    rows: dict[tuple[bool, str], dict[str, None]] = collections.defaultdict(dict)
    for target, config in CONFIGS.items():
        requirements = [constraint.requirement for constraint in config.constraints]
        constraints = "; ".join(filter(None, [*requirements, config.limits]))
        if target.namespace != "xnnlower":
            rows[bool(config.traits & Trait.NATIVE_HALF), constraints][f"`{target._opname}`"] = None
    lines = sorted((", ".join(sorted(names)), "yes" * half, text) for (half, text), names in rows.items())
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    print(markdown(), end="")
