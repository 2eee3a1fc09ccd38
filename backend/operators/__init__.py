"""One file for each family of operators. Importing a file registers its configs."""

from xnnlower.backend.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    borders,
    casts,
    conditions,
    convolution,
    indexing,
    indices,
    linear,
    norms,
    pooling,
    quantization,
    reductions,
    resizing,
    sampling,
    sequences,
    slicing,
    views,
)
