"""Building a memory bank of bounded size from a stream of good images' tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from detfs.modeling.memory_bank import (
    MemoryBank,
    compute_nearest_distances,
    compute_peak_distance,
    normalize_blocks,
)

MAX_ENTRIES = 16_384
COMPONENT_COUNT = 96
MAX_PCA_TOKENS = 8192
MAX_RETAINED_TOKENS = 200_000  # of the images that are scored again against the final bank
INSERTION_CHUNK_SIZE = 1024
MAX_GOOD_DISTANCE_RATIO = 0.8  # of `max_distance`, for the tokens of a learned image
MAX_MEAN_QUANTILE = 0.9  # of the good images' mean distances; omits an outlier's
EARLIER_IMAGE = -1  # the image index of the entries that a bank had before


def create_empty_bank(images: Sequence[Tensor], *, block_count: int) -> MemoryBank:
    """Fit the principal subspace to the (T, D) tokens of `images`."""
    generator = torch.Generator().manual_seed(0)
    count = MAX_PCA_TOKENS // len(images)
    samples = [
        tokens[torch.randperm(len(tokens), generator=generator)[:count]] for tokens in images
    ]
    tokens = normalize_blocks(torch.cat(samples), block_count)
    mean = tokens.mean(0)
    centered = tokens - mean
    components = torch.linalg.eigh(centered.T @ centered)[1][:, -COMPONENT_COUNT:].contiguous()
    return MemoryBank(
        mean=mean.view(block_count, -1),
        components=components,
        entries=components.new_zeros(0, components.shape[1]),
        offsets=mean.new_zeros(0),
        priorities=mean.new_zeros(0),
        max_distance=mean.new_ones(()),
        max_mean_distance=mean.new_zeros(()),
        checksums=mean.new_zeros(0, dtype=torch.int64),
    )


@dataclass
class CoresetBuilder:
    """Inserts images into `bank`, and evicts the entries that are nearest to an earlier one."""

    bank: MemoryBank
    max_entries: int = MAX_ENTRIES
    max_retained_tokens: int = MAX_RETAINED_TOKENS
    _image_indices: Tensor = field(init=False)  # (N,) of each entry
    _statistics: list[Tensor] = field(default_factory=list)  # of the distances to earlier images
    _retained: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # the first projections

    def __post_init__(self) -> None:
        self._image_indices = torch.full_like(self.bank.offsets, EARLIER_IMAGE, dtype=torch.int64)

    def add_image(self, tokens: Tensor, checksum: int) -> None:
        """Insert one image's (T, D) backbone `tokens`."""
        bank, image_index = self.bank, len(self._statistics)
        coordinates, residuals = bank.project_tokens(tokens)
        distances = compute_nearest_distances(coordinates, bank.entries, bank.offsets)
        self._statistics.append(_compute_peak_and_mean(distances + residuals))
        if sum(len(retained) for retained, _ in self._retained) < self.max_retained_tokens:
            self._retained.append((coordinates, residuals))
        priorities = torch.cat(
            [_compute_predecessor_distances(c) for c in coordinates.split(INSERTION_CHUNK_SIZE)]
        )
        checksums = torch.cat([bank.checksums, bank.checksums.new_tensor([checksum])])
        self.bank = replace(bank, checksums=checksums)
        priorities = priorities.minimum(distances)
        self._insert_entries(coordinates, torch.zeros_like(residuals), priorities, image_index)

    def compute_held_out_distances(self, *, fits_baseline: bool = False) -> list[float]:
        """Each added image's peak distance to the other images; infinite if there are none.

        `fits_baseline` first raises the bank's `max_mean_distance` to that of these images.
        """
        if not self._statistics:
            return []
        statistics = torch.stack(self._statistics)
        for image_index, projections in enumerate(self._retained):
            distances = self.compute_token_distances(*projections, image_index)
            statistics[image_index] = _compute_peak_and_mean(distances)
        peaks, means = statistics.unbind(1)
        if fits_baseline and means.isfinite().all():
            limit = means.quantile(MAX_MEAN_QUANTILE).maximum(self.bank.max_mean_distance)
            self.bank = replace(self.bank, max_mean_distance=limit)
        return (peaks - self.bank.compute_baseline(means)).tolist()

    def compute_token_distances(
        self, coordinates: Tensor, residuals: Tensor, held_out_index: int
    ) -> Tensor:
        """(T,) distances of projected tokens to the entries of all images but one."""
        mask = self._image_indices != held_out_index
        entries, offsets = self.bank.entries[mask], self.bank.offsets[mask]
        return compute_nearest_distances(coordinates, entries, offsets) + residuals

    def build_bank(self, max_distance: float) -> MemoryBank:
        """Set `max_distance`, and add entries for the retained tokens that come close to it."""
        for image_index, (coordinates, residuals) in enumerate(self._retained):
            nearest = compute_nearest_distances(coordinates, self.bank.entries, self.bank.offsets)
            limit = MAX_GOOD_DISTANCE_RATIO * max_distance
            limit += float(self.bank.compute_baseline(residuals.clamp_max(limit).mean()))
            mask = nearest + residuals > limit
            offsets = (limit - residuals[mask]).clamp_max(0)
            self._insert_entries(
                coordinates[mask], offsets, (nearest + residuals)[mask], image_index
            )
        return replace(self.bank, max_distance=self.bank.mean.new_tensor(max_distance))

    def _insert_entries(
        self, entries: Tensor, offsets: Tensor, priorities: Tensor, image_index: int
    ) -> None:
        bank = self.bank
        all_priorities = torch.cat([bank.priorities, priorities])
        keep_indices = all_priorities.argsort(descending=True, stable=True)[: self.max_entries]
        image_indices = torch.full_like(priorities, image_index, dtype=torch.int64)
        self._image_indices = torch.cat([self._image_indices, image_indices])[keep_indices]
        self.bank = replace(
            bank,
            entries=torch.cat([bank.entries, entries])[keep_indices],
            offsets=torch.cat([bank.offsets, offsets])[keep_indices],
            priorities=all_priorities[keep_indices],
        )


def _compute_peak_and_mean(distances: Tensor) -> Tensor:
    return torch.stack([compute_peak_distance(distances), distances.mean()])


def _compute_predecessor_distances(coordinates: Tensor) -> Tensor:
    """(T,) each row's squared distance to the nearest earlier row. The first has the maximum, 4."""
    distances = torch.cdist(coordinates, coordinates).square()
    return distances.masked_fill(torch.ones_like(distances, dtype=torch.bool).triu(), 4).amin(1)
