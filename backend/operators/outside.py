"""What is known of operators that have no visitor, and so always run outside the delegates.

Any other may give NaN or infinity, and may magnify the errors of its operands' small elements.
"""

from torch import fx

from xnnlower.backend.operators.registry import Trait, config_of
from xnnlower.backend.reading.calls import operator_of

_NAMES = {
    # The views have configs only as the copies that ExecuTorch makes of them.
    Trait.SELECTS: "embedding gather view_as_real_copy select slice view squeeze unsqueeze permute expand alias",
    Trait.INDEX_RESULT: "argsort sort topk kthvalue median mode cummax cummin",
    Trait.STEP: "floor_divide remainder fmod histc acos asin acosh atanh",
    Trait.NOISY: "custom_sdpa sdpa_with_kv_cache _fft_r2c",
    Trait.TAME: "embedding_byte index_put scatter scalar_tensor erf atan roi_align deform_conv2d",
}
_TRAITS = {name: trait for trait, names in _NAMES.items() for name in names.split()}


def traits_of(node: fx.Node) -> Trait:
    if config := config_of(node):
        return config.traits
    return _TRAITS.get(operator_of(node), Trait.NONE)
