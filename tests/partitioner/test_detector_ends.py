"""torchvision's operators, which have no kernel in the runtime."""

import torch
from torchvision import ops

from tests.lowering import check, export
from xnnlower import tools


def on_a_grid(count):
    """Many scores tie, many overlaps lie right on the threshold, and some boxes are empty or inverted."""
    corners = torch.randint(0, 12, (count, 2)).float()
    return torch.cat([corners, corners + torch.randint(-1, 6, (count, 2))], 1), torch.randint(1, 9, (count,)).float()


def in_a_chain(count):
    """Each suppresses only the next, so the fate of the last hangs on all the others."""
    return torch.tensor([0.0, 0, 4, 1]) + torch.arange(count)[:, None] * torch.tensor([1.0, 0, 1, 0]), torch.ones(count)


def test_suppression_keeps_the_very_boxes_that_torchvision_keeps():
    boxes, scores = on_a_grid(300)
    others = [on_a_grid(300), in_a_chain(300), (boxes[:1].repeat(300, 1), scores)]
    check(lambda boxes, scores: ops.nms(boxes, scores, 0.4), boxes, scores, others=others, outside=None, delegates=None)


def test_too_many_candidates_are_refused():
    report = tools.explain(export(lambda boxes, scores: ops.nms(boxes, scores, 0.5), on_a_grid(40_000)))
    assert "32,768" in report.refusals[0].reason and report.missing_kernels == ["torchvision::nms"]


def regions(count):
    """In two images. Some reach beyond the map, or lie wholly outside it."""
    corners = torch.randn(count, 2) * 12 + 6
    return torch.cat([torch.randint(0, 2, (count, 1)), corners, corners + torch.rand(count, 2) ** 2 * 60], 1)


def test_regions_with_as_many_samples_as_they_need():
    check(lambda x, boxes: ops.roi_align(x, boxes, (2, 3), 0.5, -1, True), torch.randn(2, 3, 9, 11), regions(12))
