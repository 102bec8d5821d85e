"""The cosine classifier of TFA (Wang et al. 2020), the baseline that RepMet is compared with."""

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.modeling.repmet import RepMet

LOGIT_SCALE = 20.0


class CosineClassifier(RepMet):
    """One weight for each class and one for the background, trained by cross-entropy alone.

    The weights are in RepMet's first mode slots, so the two classifiers have the same state dict.
    """

    @torch.no_grad()
    def project_representatives(self) -> None:
        means = _normalize_sum(F.normalize(self.representatives, dim=-1) * self.active[..., None])
        weights = F.pad(means, (0, 0, 0, self.active.shape[1] - 1))
        self.set_classes(weights, weights.any(-1), self.shots)
        background = F.normalize(self.background, dim=-1) if len(self.background) else -means[:, 0]
        self.set_background(_normalize_sum(background))

    def _compute_logits(self, embeddings: Tensor, distances: Tensor) -> Tensor:
        background = F.pad(embeddings @ F.normalize(self.background, dim=-1).T, (0, 1), value=-1)
        return LOGIT_SCALE * torch.cat([1 - distances / 2, background.amax(1, keepdim=True)], dim=1)

    def compute_region_losses(self, embeddings: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"class": super().compute_region_losses(embeddings, labels)["class"]}


def _normalize_sum(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.sum(-2, keepdim=True), dim=-1)
