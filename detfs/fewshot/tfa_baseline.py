"""The two-stage fine-tuning approach (TFA, Wang et al. 2020), with a cosine classifier."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from detfs.bundle.model import Model
from detfs.fewshot.pseudo_labels import add_pseudo_labels
from detfs.fewshot.repmet_baseline import EPOCHS, embed_supports, finetune_roi_head
from detfs.fewshot.support_set import SupportSet
from detfs.inference.postprocessing import detect_objects
from detfs.modeling.backbones.frozen_vit import Features
from detfs.modeling.faster_rcnn import ClassAgnosticRCNN
from detfs.modeling.pyramid_rcnn import PyramidRCNN
from detfs.structures import LabeledImage
from detfs.training.imprinting import imprint_supports
from detfs.training.loop import optimize_parameters
from detfs.training.losses import forward_train_batch


@dataclass
class TFALearner:
    """Appends the novel classes to the network, and fine-tunes its last layers on all classes."""

    model: Model
    support_set: SupportSet

    @property
    def _network(self) -> PyramidRCNN | ClassAgnosticRCNN:
        network = self.model.network
        return network if isinstance(network, PyramidRCNN) else self.model.class_agnostic_network

    def solve(self) -> None:
        network = self._network
        base_class_count = network.class_count
        embeddings, labels = embed_supports(self.model, self.support_set)
        if (is_novel := labels >= base_class_count).any():
            novel_network = self.model.drop_classes().network if base_class_count else network
            novel_labels = labels[is_novel] - base_class_count
            imprint_supports(novel_network, embeddings[is_novel], novel_labels)
            if base_class_count:
                network.append_classes(novel_network)
        network.classifier.project_representatives()

    def finetune(self, rng: np.random.Generator) -> bool:
        network = self._network
        train = finetune_roi_head if isinstance(network, PyramidRCNN) else _finetune_on_tiles
        train(self.model, self.support_set, rng, network.box_head.output, network.classifier)
        return True


def _finetune_on_tiles(
    model: Model, support_set: SupportSet, rng: np.random.Generator, *modules: nn.Module
) -> None:
    """Train `modules` on unaugmented tiles, ignoring likely unlabeled objects in each epoch."""
    settings, generator = model.settings.learn, torch.Generator().manual_seed(model.settings.seed)

    def generate_batches() -> Iterator[tuple[Features, LabeledImage]]:
        while True:
            for chunk_index in range(len(support_set)):
                chunk = support_set[chunk_index]
                for tile_index in rng.permutation(len(chunk.tiles)):
                    tile, features = chunk.tiles[tile_index], chunk.features[tile_index]
                    labels = tile.labels
                    if not tile.complete:
                        (detections,) = detect_objects(model, features)
                        labels = add_pseudo_labels(labels, detections, accept_pseudo_labels=False)
                    yield features, labels

    optimize_parameters(
        [(module.parameters(), settings.learning_rate) for module in modules],
        generate_batches(),
        lambda batch: forward_train_batch(model, [batch[0]], [batch[1]], 1, [generator]).losses,
        steps=math.ceil(settings.effort * EPOCHS * len(support_set.tiles)),
        runtime=model.runtime,
        name="learn",
        log_dir=model.settings.log_dir,
    )
