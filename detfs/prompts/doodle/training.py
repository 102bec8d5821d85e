"""Training the encoders on triplets, and scoring sketch-based retrieval."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from detfs.bundle.runtime import Runtime, use_seed
from detfs.errors import DatasetError
from detfs.prompts.doodle import losses
from detfs.prompts.doodle.network import AttentionEncoder, DoodleNetwork, average_tokens
from detfs.prompts.doodle.samples import Samples
from detfs.prompts.siglip import SiglipEncoder
from detfs.training.loop import optimize_parameters

RUNTIME = Runtime(torch.device("cpu"), torch.float32)
CHANNEL_LEARNING_RATE_FACTOR = 0.05  # for the parameters of which there is one a channel or more
WHITENING_FLOOR = 0.01  # a direction with this fraction of the variance is scaled by sqrt(1/2)

LossName = Literal["triplet", "domain", "semantic"]
type Triplets = tuple[int, Tensor, Tensor, Tensor]  # the step, and rows of sketches and photos


@dataclass(frozen=True)
class DoodleConfig:
    losses: Annotated[tuple[LossName, ...], Meta(min_length=1)] = get_args(LossName)
    epochs: Annotated[int, Meta(ge=1)] = 30
    steps_per_epoch: Annotated[int, Meta(ge=1)] = 1
    batch_size: Annotated[int, Meta(ge=1)] = 32
    learning_rate: Annotated[float, Meta(gt=0)] = 0.02
    seed: Annotated[int, Meta(ge=0)] = 0


def train_doodle_network(
    encoder: SiglipEncoder,
    sketches: Samples,
    photos: Samples,
    config: DoodleConfig,
    log_dir: str | None = None,
) -> DoodleNetwork:
    """Train on the classes that have both `sketches` and `photos`."""
    classes = sorted(set(sketches.names) & set(photos.names))
    if len(classes) < 2:
        raise DatasetError(
            f"Training needs two classes with both sketches and boxes, but found {classes}. "
            "Name each sketch file after a class of the photos."
        )
    word_vectors = encoder.embed_names(classes)
    word_vectors = F.normalize(word_vectors - word_vectors.mean(0), dim=1)
    network = initialize_network(sketches, photos)
    with use_seed(config.seed):
        classifier = nn.Sequential(nn.Linear(encoder.width, 64), nn.ReLU(), nn.Linear(64, 1))
    # The word vectors are in the encoders' space. A dense decoder would absorb the loss.
    decoder_gains = nn.Parameter(torch.ones(encoder.width))

    def compute_losses(batch: Triplets) -> dict[str, Tensor]:
        step, sketch_rows, positive_rows, negative_rows = batch
        triplet = (
            network.sketch_encoder(*sketches.get_inputs(sketch_rows)),
            network.photo_encoder(*photos.get_inputs(positive_rows)),
            network.photo_encoder(*photos.get_inputs(negative_rows)),
        )
        strength = losses.compute_reversal_strength(step / config.steps_per_epoch)
        targets = word_vectors[[classes.index(sketches.names[row]) for row in sketch_rows]]
        values = {
            "triplet": losses.compute_triplet_loss(*triplet),
            "domain": losses.compute_domain_loss(classifier, *triplet, strength=strength),
            "semantic": losses.compute_semantic_loss(
                decoder_gains.mul, *triplet, word_vectors=targets
            ),
        }
        return {name: values[name] for name in config.losses}

    encoders = network.sketch_encoder, network.photo_encoder
    mixing_weights = [p for side in encoders for p in (side.query_weights, side.token_weight)]
    channel_weights = [side.channel_gains for side in encoders]
    channel_weights += [decoder_gains, *classifier.parameters()]
    optimize_parameters(
        [
            (mixing_weights, config.learning_rate),
            (channel_weights, CHANNEL_LEARNING_RATE_FACTOR * config.learning_rate),
        ],
        _iter_triplets(sketches, photos, classes, config),
        compute_losses,
        steps=config.epochs * config.steps_per_epoch,
        runtime=RUNTIME,
        name="doodle",
        log_dir=log_dir,
    )
    return network.requires_grad_(False)


@torch.no_grad()
def initialize_network(sketches: Samples, photos: Samples) -> DoodleNetwork:
    """Fit each encoder's means and whitening to its domain, in closed form.

    They keep the frozen width: a projection that is fitted to a few classes loses the others.
    """
    network = DoodleNetwork(width=photos.embeddings.shape[1])
    for encoder, samples in (network.sketch_encoder, sketches), (network.photo_encoder, photos):
        averages = [average_tokens(*inputs[:2]) for inputs in samples.iter_inputs()]
        encoder.mean.copy_(samples.embeddings.mean(0))
        encoder.token_mean.copy_(torch.cat(averages).mean(0))
        encoder.whitening.copy_(compute_whitening(embed_samples(encoder, samples), samples.names))
    return network


def compute_whitening(embeddings: Tensor, names: list[str]) -> Tensor:
    """Return the (D, D) matrix that attenuates the within-class variance of (R, D) `embeddings`."""
    labels = torch.from_numpy(np.unique(names, return_inverse=True)[1])
    membership = F.one_hot(labels).to(embeddings)
    residuals = embeddings - membership @ ((membership / membership.sum(0)).T @ embeddings)
    variance, eigenvectors = torch.linalg.eigh(residuals.T @ residuals)
    fractions = variance.clamp_min(0) / variance.sum().clamp_min(1e-9)
    whitening: Tensor = eigenvectors * (1 + fractions / WHITENING_FLOOR) ** -0.5 @ eigenvectors.T
    return whitening


def _iter_triplets(
    sketches: Samples, photos: Samples, classes: list[str], config: DoodleConfig
) -> Iterator[Triplets]:
    """Classes are sampled uniformly, whatever their number of boxes."""
    rng = np.random.default_rng(config.seed)
    sketch_rows, photo_rows = (
        [np.flatnonzero(np.array(samples.names) == name) for name in classes]
        for samples in (sketches, photos)
    )

    def sample_rows(rows_by_label: list[np.ndarray], labels: np.ndarray) -> Tensor:
        return torch.tensor([rng.choice(rows_by_label[label]) for label in labels])

    for step in range(config.epochs * config.steps_per_epoch):
        labels = rng.integers(len(classes), size=config.batch_size)
        other_labels = (labels + rng.integers(1, len(classes), len(labels))) % len(classes)
        yield (
            step,
            sample_rows(sketch_rows, labels),
            sample_rows(photo_rows, labels),
            sample_rows(photo_rows, other_labels),
        )


@torch.no_grad()
def embed_samples(encoder: AttentionEncoder, samples: Samples) -> Tensor:
    return torch.cat([encoder(*inputs) for inputs in samples.iter_inputs()])


def compute_retrieval_map(
    queries: Tensor, query_names: list[str], gallery: Tensor, gallery_names: list[str]
) -> float:
    """Return the mean, in percent, of each query's AP when `gallery` is ranked by cosine."""
    from sklearn.metrics import average_precision_score  # slow to import

    cosines, names = F.normalize(queries) @ F.normalize(gallery).T, np.array(gallery_names)
    rows = zip(query_names, cosines.numpy(), strict=True)
    return 100 * float(np.mean([average_precision_score(names == n, row) for n, row in rows]))
