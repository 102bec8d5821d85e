"""The ground truth of a batch of images, and matching regions to it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from detfs.modeling import box_ops

PADDING = -2
IGNORED = -1
OBJECT_IOU = 0.5  # a region with at least this IoU is foreground
BACKGROUND_IOU = 0.35  # a region with a lower IoU is background

ReduceSum = Callable[[Tensor], Tensor]
"""Sums a count over the shards of a batch, one in each process."""


def reduce_single_process(count: Tensor) -> Tensor:
    return count


@dataclass(frozen=True)
class Targets:
    """Ground-truth boxes in input pixels, padded to the same count N >= 1 in each of B images."""

    boxes: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N) class indices, IGNORED or PADDING
    background_weight: float  # the loss weight of the area outside every box
    reduce_sum: ReduceSum = reduce_single_process

    @staticmethod
    def from_sequences(
        boxes: Sequence[Tensor],
        labels: Sequence[Tensor],
        background_weight: float,
        reduce_sum: ReduceSum = reduce_single_process,
    ) -> Targets:
        # A temporary extra image keeps N >= 1 when no image has a box.
        return Targets(
            pad_sequence([*boxes, torch.zeros(1, 4)], batch_first=True)[:-1],
            pad_sequence(
                [*labels, torch.tensor([PADDING])], batch_first=True, padding_value=PADDING
            )[:-1],
            background_weight,
            reduce_sum,
        )

    def to(self, device: torch.device) -> Targets:
        return replace(self, boxes=self.boxes.to(device), labels=self.labels.to(device))

    @property
    def object_mask(self) -> Tensor:
        return self.labels >= 0

    @property
    def ignored_mask(self) -> Tensor:
        return self.labels == IGNORED

    def gather_boxes(self, index: Tensor) -> Tensor:
        """The (B, R, 4) boxes at a (B, R) `index`."""
        return box_ops.gather_boxes(self.boxes, index)

    def sample_jittered_boxes(
        self, count: int, max_std: float, generators: Iterable[torch.Generator]
    ) -> Tensor:
        """(B, count, 4) jittered boxes of random objects, or of the first box if there is none.

        An image's result depends only on its generator, not on the rest of the batch.
        """
        samples = []
        for boxes, object_mask, generator in zip(
            self.boxes.cpu(), self.object_mask.cpu(), generators, strict=False
        ):
            boxes = boxes[object_mask] if object_mask.any() else boxes[:1]
            indices = torch.randint(len(boxes), (count,), generator=generator)
            samples.append(box_ops.jitter_boxes(boxes[indices], max_std, generator))
        return torch.stack(samples).to(self.boxes.device)

    def match_boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For (B, R, 4) `boxes`: the highest IoU with an object, its index, and a loss weight.

        A non-foreground region has weight 0 if it is on an ignored box, and always if
        `background_weight` is 0, because it may contain an unlabeled object.
        """
        boxes, gt_boxes = boxes[:, :, None], self.boxes[:, None]
        pairwise_iou = box_ops.compute_iou(boxes, gt_boxes)  # (B, R, N)
        iou, matched_gt_index = (pairwise_iou * self.object_mask[:, None]).max(2)
        is_on_box = (pairwise_iou >= BACKGROUND_IOU) | (box_ops.compute_ioa(boxes, gt_boxes) > 0.5)
        is_ignored = (is_on_box & self.ignored_mask[:, None]).any(2) & (iou < OBJECT_IOU)
        is_near_object = iou >= (0.1 if self.background_weight else OBJECT_IOU)
        weight = torch.where(is_near_object, 1.0, self.background_weight) * ~is_ignored
        return iou, matched_gt_index, weight

    def assign_labels(
        self, iou: Tensor, matched_gt_index: Tensor, weight: Tensor, *, background_label: int
    ) -> tuple[Tensor, Tensor]:
        """Each region's label and weight, from `match_boxes`. An ambiguous IoU has weight 0."""
        is_foreground = iou >= OBJECT_IOU
        labels = self.labels.gather(1, matched_gt_index).where(is_foreground, background_label)
        return labels, weight * (is_foreground | (iou < BACKGROUND_IOU))
