"""The examples of each step of adaptation: from fixed pools, or in epochs over the datasets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from detfs.adaptation.domain_sampling import ScaledSample, iter_shuffled, load_tiles
from detfs.fewshot.support_set import SupportTile
from detfs.modeling.backbones.frozen_vit import Features
from detfs.structures import LabeledImage

CLASS_MATCH_PROBABILITY = 0.5  # that a pooled source image has a class of the target image


@dataclass(frozen=True)
class Example:
    features: Features
    labels: LabeledImage  # in input pixels

    @property
    def classes(self) -> set[int]:
        return set(self.labels.labels[~self.labels.ignored].tolist())

    def select_classes(self, class_offset: int, count: int) -> Example:
        """Relabel `count` classes from `class_offset` as 0, 1, ..., and ignore all other boxes."""
        labels = self.labels.labels - class_offset
        ignored = self.labels.ignored | (labels < 0) | (labels >= count)
        return Example(self.features, replace(self.labels, labels=labels, ignored=ignored))


type ExamplePair = tuple[Example, Example]  # of the source and the target domain


def iter_pool_pairs(
    source: Sequence[Example], target: Sequence[Example], rng: np.random.Generator
) -> Iterator[ExamplePair]:
    """Pair each `target` example in turn with a random `source` example, without end."""
    for target_example in iter_shuffled(target, rng):
        matching = [example for example in source if example.classes & target_example.classes]
        pool = matching if matching and rng.random() < CLASS_MATCH_PROBABILITY else source
        yield pool[int(rng.integers(len(pool)))], target_example


def iter_epoch_examples(
    tiles: Sequence[SupportTile],
    extract_example: Callable[[ScaledSample], Example],
    rng: np.random.Generator,
) -> Iterator[Example]:
    """Yield every tile once in each epoch, randomly flipped. No image stays in memory."""
    for tile in iter_shuffled(tiles, rng):
        (sample,) = load_tiles([tile])
        yield extract_example(sample.flip() if rng.random() < 0.5 else sample)
