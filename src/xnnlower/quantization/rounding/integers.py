"""Rounds a weight matrix to integers, with one scale for each row, or for each group in a row."""

import dataclasses

import torch

from xnnlower.quantization.graph.deferred import row_blocks, rows_at

# The shares of a row's largest weight that are tried as the end of the 4-bit range.
_CLIPS = torch.linspace(0.3, 1.0, 11).tolist()
# Added to the diagonal of the inputs' moments, as a share of each entry, so that few samples are not overfitted.
_DAMPING = 0.1
_COLUMNS_AT_ONCE = 64
_SEARCHED_AT_ONCE = 2**16  # Weights. So many stay in the CPU's cache while every clip is tried on them.
_JUDGED_ROWS = 64
_SMALLEST_SCALE = 2.0**-60  # XNNPACK takes no scale of 0, which a row of zeros would have.


@dataclasses.dataclass(frozen=True)
class Rounded:
    values: torch.Tensor  # int8, [rows, columns]
    scales: torch.Tensor  # float32, [rows], or [rows, groups]
    bits: int
    errors: torch.Tensor | None = None  # Each output's mean square error, where moments have predicted it.

    def real(self) -> torch.Tensor:
        scales = self.scales.reshape(len(self.values), -1, 1)
        return (self.values.unflatten(1, (scales.shape[1], -1)) * scales).flatten(1)

    def noise(self, weight: torch.Tensor, moments: torch.Tensor | None = None) -> float:
        """Over signal, in some rows of the weight that this stands for, or in their products with such inputs."""
        rows = torch.arange(0, len(weight), -(-len(weight) // _JUDGED_ROWS))
        exact = rows_at(weight, rows)
        both = Rounded(self.values[rows], self.scales[rows], self.bits).real() - exact, exact
        noise, signal = (float((x * (x if moments is None else x @ moments)).sum()) for x in both)
        return max(noise, 0) / signal if signal > 0 else 0.0


def round_to_nearest(weight: torch.Tensor, bits: int) -> Rounded:
    values, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    for rows in row_blocks(weight):
        scales[rows] = _best_scales(block := weight[rows], bits, torch.ones(weight.shape[1]))
        values[rows] = _nearest(block / scales[rows, None], bits)
    return Rounded(values, scales, bits)


def round_with_correction(
    weight: torch.Tensor, bits: int, moments: torch.Tensor, group: int | None = None, doubt: float = 0
) -> Rounded:
    """Round column by column, and let the later columns make up for the errors of the earlier, as GPTQ does.

    `moments` is the mean of x xᵀ over the layer's inputs x.
    With `group`, each run of so many weights has a scale of its own. `doubt` is more damping, for moments that
    come from few inputs.
    """
    energy = moments.diagonal()
    damped = energy * (1 + _DAMPING + doubt) + _DAMPING / 50 * energy.mean() + torch.finfo().tiny
    # Rounding starts from the last column, which has the most others to lean on. The strongest inputs go there.
    order = damped.argsort(stable=True)
    moments = moments[order[:, None], order]
    moments.diagonal().copy_(damped[order])
    factor = torch.linalg.cholesky(moments)
    pivots = factor.diagonal().clone()
    feedback = factor.div_(pivots).T.contiguous()

    values, errors = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    stored = torch.empty(len(weight), weight.shape[1] // group) if group else torch.empty(len(weight))
    for rows in row_blocks(weight):
        scales, steps = _best_scales(block := weight[rows], bits, damped / damped.mean()), None
        if group:  # XNNPACK keeps the scales of groups in bfloat16.
            stored[rows] = (
                _best_scales(block.reshape(-1, group), bits, torch.ones(group)).bfloat16().view(len(block), -1)
            )
            steps = (stored[rows] / scales[:, None]).T[order // group]
        else:
            stored[rows] = scales
        columns, residuals = _round_columns((block / scales[:, None]).T[order], bits, feedback, steps)
        values[rows] = columns.to(torch.int8)[order.argsort()].T
        errors[rows] = pivots.square() @ residuals.square_() * scales.square()
    return Rounded(values, stored, bits, errors)


def _round_columns(
    columns: torch.Tensor, bits: int, feedback: torch.Tensor, steps: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The integers, and how far each lies from what it aimed at. Both have the matrix's columns as their rows.

    `steps` is what an integer of 1 stands for in each place, if that is not 1.
    """
    aims, integers, misses = columns.clone(), torch.empty_like(columns), torch.empty_like(columns)
    for end in range(len(columns), 0, -_COLUMNS_AT_ONCE):
        start = max(end - _COLUMNS_AT_ONCE, 0)
        aims[start:end].addmm_(feedback[start:end, end:], misses[end:])
        for i in reversed(range(start, end)):
            aim = aims[i].addmv_(misses[i + 1 : end].T, feedback[i, i + 1 : end])
            integers[i] = nearest = _nearest(aim if steps is None else aim / steps[i], bits)
            torch.sub(columns[i], nearest if steps is None else nearest * steps[i], out=misses[i])
    return integers, aims.sub_(integers if steps is None else integers * steps)


def _best_scales(weight: torch.Tensor, bits: int, importance: torch.Tensor) -> torch.Tensor:
    """For each row, the scale with the least square error, with the columns weighted by `importance`."""
    widest = (torch.maximum(weight.amax(1), -weight.amin(1)) / (2 ** (bits - 1) - 1)).clamp(min=_SMALLEST_SCALE)
    if bits == 8:  # With so fine a grid, clipping gains nothing.
        return widest
    clips = []
    for rows in row_blocks(weight, _SEARCHED_AT_ONCE):
        unclipped = weight[rows] / widest[rows, None]
        errors = []
        for clip in _CLIPS:
            stretched = unclipped / clip
            errors.append(_nearest(stretched, bits).sub_(stretched).square_() @ importance * clip**2)
        clips.append(torch.tensor(_CLIPS)[torch.stack(errors).argmin(0)])
    return widest * torch.cat(clips)


def _nearest(values: torch.Tensor, bits: int) -> torch.Tensor:
    # Some Arm kernels add two products in 16 bits, which a weight of -128 could overflow.
    return values.round().clamp_(max(-(2 ** (bits - 1)), -127), 2 ** (bits - 1) - 1)
