"""PatchCore (Roth et al. 2022) on timm's ResNet-50, the baseline of anomalies.py."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.data.images import load_image
from detfs.data.resizing import resize_image
from detfs.modeling.backbones.frozen_vit import find_weights, normalize_imagenet
from detfs.modeling.backbones.timm_models import create_timm_extractor

BACKBONE = "timm/resnet50.a1_in1k"
INPUT_SIZE = (224, 224)  # The image is not center-cropped, since defects can be at its border.
PROJECTION_DIM = 128  # of the random projection in which the coreset is selected
CORESET_FRACTION = 0.1


class PatchCore:
    """Locally averaged features of stages 2 and 3, and a greedy k-center coreset of them."""

    def __init__(self, backbone: str = BACKBONE) -> None:
        self._resnet = create_timm_extractor(backbone, [2, 3], find_weights(backbone, None))
        self._resnet.to(memory_format=torch.channels_last)
        self.cache: dict[Path, Tensor] = {}

    @torch.no_grad()
    def extract_patches(self, path: Path) -> Tensor:
        if path not in self.cache:
            pixels = torch.from_numpy(resize_image(load_image(path), INPUT_SIZE))[None]
            fine, coarse = (
                F.avg_pool2d(stage, 3, 1, 1) for stage in self._resnet(normalize_imagenet(pixels))
            )
            # Each stage contributes half of the dimensions.
            coarse = coarse.unflatten(1, (fine.shape[1], -1)).mean(2)
            coarse = F.interpolate(coarse, fine.shape[2:], mode="bilinear")
            self.cache[path] = torch.cat([fine, coarse], dim=1)[0].flatten(1).T.contiguous()
        return self.cache[path]

    def build_coreset(self, paths: Sequence[Path]) -> Tensor:
        patches = torch.cat([self.extract_patches(path) for path in paths])
        generator = torch.Generator().manual_seed(0)
        points = patches @ torch.randn(patches.shape[1], PROJECTION_DIM, generator=generator)
        norms, distances, indices = (
            points.square().sum(1),
            torch.full([len(points)], torch.inf),
            [0],
        )
        for _ in range(round(CORESET_FRACTION * len(points)) - 1):
            to_latest = torch.addmv(
                norms + norms[indices[-1]], points, points[indices[-1]], alpha=-2
            )
            distances = distances.minimum(to_latest)
            indices.append(int(distances.argmax()))
        return patches[indices]

    def score_image(self, path: Path, coreset: Tensor) -> float:
        """Return the largest distance of a patch to the coreset."""
        return float(torch.cdist(self.extract_patches(path), coreset).amin(1).max())
