"""The frozen features of labeled sketches and photo regions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from detfs.data.images import load_labeled_image
from detfs.data.paths import normalize_name
from detfs.data.pixels import Pixels
from detfs.data.resizing import get_image_size
from detfs.errors import DatasetError
from detfs.prompts.siglip import SiglipEncoder, compute_token_coverage
from detfs.prompts.sketch_files import read_sketches
from detfs.structures import Dataset
from detfs.training.loop import track_progress

REGIONS_PER_BATCH = 32
# The names of Quick, Draw! and of VOC that differ from COCO's.
SYNONYMS = {
    **{"house plant": "potted plant", "sailboat": "boat", "speedboat": "boat"},
    **{"table": "dining table", "television": "tv", "wine bottle": "bottle"},
    **{"aeroplane": "airplane", "diningtable": "dining table", "motorbike": "motorcycle"},
    **{"pottedplant": "potted plant", "sofa": "couch", "tvmonitor": "tv"},
}


@dataclass(frozen=True)
class Samples:
    """R regions of N images. A sketch is one region."""

    tokens: Tensor  # (N, H, W, D) float16 token embeddings
    image_indices: Tensor  # (R,)
    coverage: Tensor  # (R, H, W)
    embeddings: Tensor  # (R, D)
    names: list[str]  # (R,) canonical class names

    def get_inputs(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the arguments of an `AttentionEncoder` for the regions in `rows`."""
        tokens = self.tokens[self.image_indices[rows]].float()
        return tokens, self.coverage[rows], self.embeddings[rows]

    def iter_inputs(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield `get_inputs` of all regions, in batches."""
        return map(self.get_inputs, torch.arange(len(self.names)).split(REGIONS_PER_BATCH))


def get_canonical_name(name: str) -> str:
    return SYNONYMS.get(normalize_name(name), normalize_name(name))


def find_sketch_files(directory: Path) -> list[tuple[str, Path]]:
    """List each CLASS.ndjson in `directory`, with its canonical class name."""
    if not (paths := sorted(directory.glob("*.ndjson"))):
        raise DatasetError(f"{directory} has no Quick, Draw! files. Expected CLASS.ndjson in it.")
    return [(get_canonical_name(path.stem), path) for path in paths]


def encode_sketches(
    encoder: SiglipEncoder, files: Sequence[tuple[str, Path]], max_count: int | None
) -> Samples:
    """Encode the first `max_count` drawings of each of `files`."""
    images = (
        (pixels, torch.tensor([[0.0, 0.0, *get_image_size(pixels)]]), [name])
        for name, path in track_progress(files, "sketches")
        for pixels in read_sketches(path, max_count=max_count)
    )
    return _encode_regions(encoder, images)


def encode_photos(encoder: SiglipEncoder, dataset: Dataset) -> Samples:
    """Encode every box of `dataset` that is not ignored."""

    def iter_images() -> Iterator[tuple[Pixels, Tensor, list[str]]]:
        images = [image for image in dataset.images if not image.ignored.all()]
        for pixels, image in map(load_labeled_image, track_progress(images, "photos")):
            if len((image := image.select_boxes(~image.ignored)).boxes):
                names = [get_canonical_name(dataset.classes[label]) for label in image.labels]
                yield pixels, torch.from_numpy(image.boxes), names

    return _encode_regions(encoder, iter_images())


def _encode_regions(
    encoder: SiglipEncoder, images: Iterable[tuple[Pixels, Tensor, list[str]]]
) -> Samples:
    grids, coverages, embeddings, all_names = [], [], [], []
    for pixels, boxes, names in images:
        tokens = encoder.extract_tokens(pixels)
        grids.append(encoder.embed_tokens(tokens).half())
        coverages.append(compute_token_coverage(tokens, boxes, get_image_size(pixels)))
        embeddings.append(encoder.pool_regions(tokens, coverages[-1]))
        all_names += names
    if not grids:
        raise DatasetError("Found no sketch, or no box, of the selected classes.")
    image_indices = torch.repeat_interleave(torch.tensor(list(map(len, coverages))))
    return Samples(
        torch.stack(grids), image_indices, torch.cat(coverages), torch.cat(embeddings), all_names
    )
