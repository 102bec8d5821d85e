"""A loss: --set components.loss._target_=custom_loss.ContrastiveLoss"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling.faster_rcnn import TrainingOutput


@dataclass
class ContrastiveLoss:
    """Pulls together the RoI features of well-localized regions of one class."""

    temperature: float = 0.2
    min_iou: float = 0.7

    def __call__(self, output: TrainingOutput) -> dict[str, Tensor]:
        keep_mask = output.iou >= self.min_iou
        features = F.normalize(output.hidden[keep_mask].float(), dim=-1)  # (N, width)
        labels = output.labels[keep_mask]
        is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        logits = (features @ features.T / self.temperature).float().masked_fill(is_self, -1e4)
        is_positive = (labels[:, None] == labels) & ~is_self
        loss = -logits.log_softmax(1)[is_positive].sum() / is_positive.sum().clamp_min(1)
        return {"contrastive": loss}
