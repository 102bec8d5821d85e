"""Initializing a network's embedding and representatives before base training."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.modeling import box_ops
from detfs.modeling.backbones.resnet import load_imagenet_weights
from detfs.modeling.pyramid_rcnn import PyramidRCNN
from detfs.modeling.repmet import cluster_embeddings
from detfs.modeling.roi_heads.cosine_classifier import CosineClassifier
from detfs.modeling.token_rcnn import TokenRCNN
from detfs.settings import BackboneSettings
from detfs.training.data_loader import FeatureLoader, TrainingView
from detfs.training.imprinting import imprint_classes

OBJECT_SAMPLES = 8000  # over all classes
CLASS_SAMPLE_RANGE = (20, 400)  # bounds on each class's quota
BACKGROUND_SAMPLES = 3000
BACKGROUND_MODES = 64


@torch.no_grad()
def initialize_token_network(
    network: TokenRCNN,
    views: Sequence[TrainingView],
    loader: FeatureLoader,
    class_count: int,
    generator: torch.Generator,
) -> list[Tensor]:
    """Fit the embedding and imprint the representatives. Return each class's (R, D) embeddings."""
    samples = _sample_pooled_regions(network, views, loader, class_count, generator)
    pooled = torch.stack([row for rows in samples for row in rows])
    pooled = pooled.to(network.embedding.mean.device)
    *class_samples, background = pooled.split([len(rows) for rows in samples])
    network.embedding.fit(class_samples, background)
    class_embeddings = [network.embedding.embed_frozen(rows) for rows in class_samples]
    imprint_classes(network, class_embeddings, is_imprinted=False)
    network.classifier.set_background(
        cluster_embeddings(network.embedding.embed_frozen(background), BACKGROUND_MODES)
    )
    network.classifier.project_representatives()
    return class_embeddings


def _sample_pooled_regions(
    network: TokenRCNN,
    views: Sequence[TrainingView],
    loader: FeatureLoader,
    class_count: int,
    generator: torch.Generator,
) -> list[list[Tensor]]:
    """Return the pooled tokens of each class's objects, followed by those of background regions."""
    quota = int(np.clip(OBJECT_SAMPLES // class_count, *CLASS_SAMPLE_RANGE))
    box_counts, selected_views = np.zeros(class_count, np.int64), []
    for view in views:
        labels = view.scaled.labels[~view.scaled.ignored]
        if not view.flipped and (box_counts[labels] < quota).any():
            box_counts += np.bincount(labels, minlength=class_count)
            selected_views.append(view)

    samples: list[list[Tensor]] = [[] for _ in range(class_count + 1)]
    for view, features in loader.iter_views(selected_views, "features"):
        image, gt_boxes = view.scaled, torch.from_numpy(view.scaled.boxes)
        background = box_ops.sample_random_boxes(features.size, 8, generator)
        background = background[(box_ops.compute_ioa(background[:, None], gt_boxes) < 0.3).all(1)]
        regions = torch.cat([gt_boxes[torch.from_numpy(~image.ignored)], background])
        region_labels = [*image.labels[~image.ignored].tolist(), *[-1] * len(background)]
        pooled = network.embedding.pool_tokens(features.to("cpu"), regions[None])[0]
        for label, row in zip(region_labels, pooled, strict=True):
            if len(samples[label]) < (BACKGROUND_SAMPLES if label == -1 else quota):
                samples[label].append(row.clone())
    return samples


def initialize_pyramid_network(
    network: PyramidRCNN,
    backbone: BackboneSettings,
    shot_counts: Tensor,
    generator: torch.Generator,
) -> None:
    """Load ImageNet weights, and add random classifiers for the (C,) `shot_counts`."""
    load_imagenet_weights(network.resnet, backbone.name, backbone.blocks, backbone.folder)
    _, mode_count, dim = network.classifier.representatives.shape
    modes = torch.randn(len(shot_counts), mode_count, dim, generator=generator)
    modes = F.normalize(modes[:, :1] + modes / 2, dim=-1).to(shot_counts.device)
    network.reset_classes(class_count=len(modes), background_count=0)
    network.classifier.set_classes(modes, modes.any(-1), shot_counts)
    network.classifier.project_representatives()
    if not isinstance(network.classifier, CosineClassifier):
        auxiliary = nn.utils.skip_init(nn.Linear, network.embedding.in_features, len(modes) + 1)
        nn.init.normal_(auxiliary.weight, std=0.01, generator=generator)
        nn.init.zeros_(auxiliary.bias)
        network.auxiliary_classifier = auxiliary.to(shot_counts.device)
