"""Where quantizing has made a file slower or larger than float32."""

from collections.abc import Iterator

from rich.filesize import decimal as file_size

from xnnlower.backend.reading.constants import stored_tensors
from xnnlower.pipeline.options import Options
from xnnlower.pipeline.preparing import Prepared
from xnnlower.quantization.searching.ladder import time_over_float
from xnnlower.stock.bundle import Bundle

_NOTABLE, _SMALL_FILE = 1.05, 100_000


def drawbacks(prepared: Prepared, options: Options, bundle: Bundle) -> Iterator[str]:
    assert prepared.quantized is not None
    for name, method in prepared.quantized.methods.items():
        for cpu, ratio in time_over_float(method.quantizer, method.choices).items():
            if ratio > _NOTABLE:
                advice = "--target, naming that CPU," if options.quantize == "auto" else "--quantize auto"
                slower = f"{name} is slower than in float32 on {cpu}, and takes {ratio:.1f} times as long"
                yield f"By estimate, {slower}. {advice} chooses faster precisions."
    tensors = (x for model in prepared.models.values() for _, _, x in stored_tensors(model.program))
    original = sum({x.data_ptr(): x.nbytes for x in tensors}.values())
    size = sum(len(part) for part in (bundle.pte, *bundle.data.values()) if isinstance(part, bytes))
    if size > max(_NOTABLE * original, original + _SMALL_FILE):
        yield (
            f"The file is larger than the float32 model's {file_size(original)} of weights, since its float layers "
            "have larger, faster filters. --quantize auto --prefer size, or --target any, makes it small."
        )
