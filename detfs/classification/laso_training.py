"""Training LaSO's set-operation networks on random pairs of base-class images."""

from collections.abc import Iterator

import torch
from torch import Tensor

from detfs.bundle.runtime import use_seed
from detfs.classification.laso import LaSO, rectify_features
from detfs.classification.model import ClassifierModel
from detfs.classification.multi_label_samples import MultiLabelSamples
from detfs.training.loop import optimize_parameters

BATCH_SIZE = 64


def train_laso(model: ClassifierModel, samples: MultiLabelSamples) -> LaSO:
    """Train on `samples` whose features are not yet rectified."""
    settings, seed = model.settings.classify, model.settings.seed
    median = samples.features.median(0).values
    features, labels = rectify_features(samples.features, median), samples.labels
    with use_seed(seed):
        laso = LaSO(dim=features.shape[1], class_count=labels.shape[1]).to(features.device)
    laso.median = median
    generator = torch.Generator().manual_seed(seed)

    def iter_pair_indices() -> Iterator[Tensor]:
        while True:
            yield torch.randint(len(labels), (2, BATCH_SIZE), generator=generator)

    optimize_parameters(
        [(laso.parameters(), settings.learning_rate)],
        iter_pair_indices(),
        lambda pairs: laso.compute_losses(*features[pairs], *labels[pairs]),
        steps=settings.steps,
        runtime=model.runtime,
        name="laso",
        log_dir=model.settings.log_dir,
    )
    return laso.eval()
