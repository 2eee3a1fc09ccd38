"""From a classifier's logits to its scores, as its configuration says."""

from typing import Any

import torch


def scores_of(logits: torch.Tensor, config: Any) -> torch.Tensor:
    if config.problem_type == "regression":
        return logits
    is_each_apart = config.problem_type == "multi_label_classification" or logits.shape[-1] == 1
    return logits.sigmoid() if is_each_apart else logits.softmax(-1)
