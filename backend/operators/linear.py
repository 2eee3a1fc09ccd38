"""Matrix products."""

from xnnlower.backend.builder import products
from xnnlower.backend.builder.elementwise import add, affine, scaled
from xnnlower.backend.builder.products import matmul
from xnnlower.backend.builder.tensor import Tensor
from xnnlower.backend.operators.registry import Trait, aten, lowers

PRODUCT = Trait.WEIGHTED | Trait.NATIVE_HALF | Trait.EXACT

lowers(aten.mm.default, aten.bmm.default, traits=PRODUCT)(lambda x, mat2: matmul(x, mat2))
lowers(aten.matmul.default, traits=PRODUCT | Trait.PRESERVED)(lambda x, other: matmul(x, other))


@lowers(aten.linear.default, traits=PRODUCT | Trait.PRESERVED)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return affine(products.linear(x, weight) if weight.rank == 2 else matmul(x, weight), None, bias)


@lowers(aten.addmm.default, traits=PRODUCT)
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float) -> Tensor:
    product = scaled(matmul(mat1, mat2), alpha)
    # With beta 0, ATen does not read the addend, even if it holds NaN.
    return add(product, scaled(x, beta)) if beta else product
