"""The CPU implementations against torchvision's."""

import pytest
import torch
from torchvision import ops

from detfs.modeling.vision_ops import align_indexed_rois, find_nms_indices


def generate_boxes(count, generator):
    corners = 30 * torch.rand(count, 2, generator=generator) - 5
    return torch.cat([corners, corners + 0.1 + 15 * torch.rand(count, 2, generator=generator)], 1)


@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize("class_count", [None, 3])
def test_nms_keeps_the_same_boxes_as_torchvision(count, class_count):
    generator = torch.Generator().manual_seed(count)
    boxes = generate_boxes(count, generator)
    scores = torch.rand(count, generator=generator).round(decimals=1)  # with ties and zeros
    labels = torch.randint(class_count or 1, (count,), generator=generator)

    indices = find_nms_indices(boxes, scores, 0.3, class_count and labels)

    assert indices.tolist() == ops.nms(boxes + 100 * labels[:, None], scores, 0.3).tolist()


@pytest.mark.parametrize("shape", [(4, 12, 20, 5), (1, 1, 1, 1)])
def test_roi_align_equals_torchvision_inside_and_outside_the_maps(shape):
    generator = torch.Generator().manual_seed(0)
    maps, boxes = torch.randn(shape, generator=generator), generate_boxes(200, generator)
    map_indices = torch.randint(len(maps), (200,), generator=generator)

    pooled = align_indexed_rois(maps, map_indices, boxes, bins=7)

    rois = torch.cat([map_indices[:, None], boxes], dim=1)
    expected = ops.roi_align(maps.permute(0, 3, 1, 2), rois, 7, sampling_ratio=2, aligned=True)
    torch.testing.assert_close(pooled, expected, atol=1e-4, rtol=0)
