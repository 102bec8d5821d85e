"""The connected regions of an anomaly map, as tensor operations that can be exported."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling.exportable_ops import has_static_shapes
from detfs.modeling.memory_bank import SCORE_EXPONENT

KNOWN_BOX_MARGIN = 1.5  # in grid cells: an object also changes the tokens next to its box
EXPORTED_ROUND_COUNT = 12  # with too few, a winding region would be split, but never lost
MAX_SCORE = 1 - 1e-6  # keeps the odds of a score finite


def find_component_peaks(anomaly_map: Tensor, mask: Tensor) -> Tensor:
    """Return for each of the H * W cells the index of the maximum of its 8-connected component.

    A cell outside the (H, W) `mask` is its own component. This is a parallel union-find on the
    cells' ranks, so the number of rounds is logarithmic in a component's size.
    """
    is_inside = mask.flatten()
    order = anomaly_map.flatten().argsort()
    parents = ranks = order.argsort()
    for _ in range(EXPORTED_ROUND_COUNT) if torch.compiler.is_exporting() else itertools.count():
        grid = parents.where(is_inside, 0).view_as(mask).float()
        highest = F.max_pool2d(grid[None, None], 3, 1, 1).flatten().long()
        highest = highest.where(is_inside, ranks)
        if not torch.compiler.is_exporting() and highest.equal(parents):
            break
        parents = highest.scatter_reduce(0, order[parents], highest, "amax")
        parents = parents[order[parents]]
    return order[parents]


def find_cells_in_boxes(cells: Tensor, boxes: Tensor) -> Tensor:
    """Return the mask of the (N, 2) `cells` within KNOWN_BOX_MARGIN of any of (K, 4) `boxes`."""
    centers = cells[:, None] + 0.5
    is_outside = (centers < boxes[:, :2] - KNOWN_BOX_MARGIN) | (
        centers > boxes[:, 2:] + KNOWN_BOX_MARGIN
    )
    # The padding defines the reduction if K is 0.
    return F.pad(is_outside.float().sum(2), (0, 1), value=1).amin(1) < 1


def compute_contrast(anomaly_map: Tensor, mask: Tensor) -> Tensor:
    """Return each cell's distance, up to a constant factor, minus the mean outside `mask`.

    Cells with a score of 0, such as those outside the inspected region, are not in that mean.
    """
    scores = anomaly_map.clamp_max(MAX_SCORE)
    distances = (scores / (1 - scores)) ** (1 / SCORE_EXPONENT)
    weights = (~mask & (scores > 0)).float()
    return distances - (weights * distances).sum() / weights.sum().clamp_min(1)


def find_unknown_regions(
    anomaly_map: Tensor, mask: Tensor, known_boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (N, 4) boxes and (N,) maxima of the regions around the components of `mask`.

    Often only a defect's peak is in `mask`, so a region extends over connected cells with half
    the lowest contrast in `mask` (hysteresis thresholding). Its box covers those with half of its
    own peak's contrast. It does not extend into the (K, 4) `known_boxes`, and is omitted if its
    peak is in one. Boxes are in cells.
    """
    indices, width = torch.arange(mask.numel()), torch.tensor([mask.shape[1]])
    cells = torch.stack([indices % width, indices // width], dim=1).float()
    is_known, is_anomalous = find_cells_in_boxes(cells, known_boxes), mask.flatten()
    contrast = compute_contrast(anomaly_map, mask).flatten()
    min_contrast = contrast.where(is_anomalous, contrast.max()).min() / 2
    is_in_region = is_anomalous | ((contrast > min_contrast) & ~is_known)
    peak_indices = find_component_peaks(anomaly_map, is_in_region.view_as(mask))
    is_in_box = is_anomalous | (contrast > contrast[peak_indices] / 2)
    box_indices = peak_indices.where(is_in_box, indices)[:, None].expand(-1, 2)
    starts, stops = (
        corners.scatter_reduce(0, box_indices, corners, reduction)
        for corners, reduction in ((cells, "amin"), (cells + 1, "amax"))
    )
    is_unknown_peak = is_anomalous & (peak_indices == indices) & ~is_known
    boxes, scores = torch.cat([starts, stops], dim=1), anomaly_map.flatten()
    if has_static_shapes():
        return boxes, scores * is_unknown_peak
    return boxes[is_unknown_peak], scores[is_unknown_peak]
