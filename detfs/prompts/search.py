"""Ranking the regions of image files by a text, a sketch or an example."""

from collections.abc import Sequence
from pathlib import Path

from detfs.bundle.model import Model
from detfs.data.images import ImageInput, load_image
from detfs.errors import ConfigError
from detfs.io.inputs import PathLike
from detfs.io.search_results import SearchResult
from detfs.prompts.doodle.network import load_doodle_network
from detfs.prompts.queries import (
    MAX_QUERY_SKETCHES,
    rank_regions,
    score_example,
    score_names,
    score_sketches,
)
from detfs.prompts.region_index import build_region_index
from detfs.prompts.siglip import load_siglip
from detfs.prompts.sketch_files import read_sketches


def search_regions(
    model: Model,
    paths: Sequence[Path],
    *,
    text: str | None = None,
    sketch: PathLike | None = None,
    example: ImageInput | None = None,
    count: int = 24,
    sketch_model: PathLike | None = None,
) -> list[SearchResult]:
    """Return the `count` best regions in descending order. See `Detector.search`."""
    if sum(query is not None for query in (text, sketch, example)) != 1:
        raise ConfigError("Pass exactly one of `text`, `sketch` and `example`.")
    if sketch_model is not None and sketch is None:
        raise ConfigError("`sketch_model` applies only to a `sketch`. Pass one, or omit it.")
    if count < 1:
        raise ConfigError(f"`count` must be at least 1, not {count}.")
    # The query is read first, so that an invalid one fails before indexing.
    pixels = None if example is None else load_image(example)
    drawings = []
    if sketch is not None:
        drawings = read_sketches(Path(sketch).expanduser(), max_count=MAX_QUERY_SKETCHES)
    encoder, network = load_siglip(model.runtime.device), None
    if text is not None:
        encoder.embed_names([text])
    if sketch_model is not None:
        network = load_doodle_network(Path(sketch_model).expanduser(), width=encoder.width)

    index = build_region_index(model, encoder, paths, network)
    if text is not None:
        logits = score_names(index, encoder, [text])[:, 0]
    elif pixels is not None:
        logits = score_example(index, encoder, pixels)
    else:
        logits = score_sketches(index, encoder, drawings, network)
    regions, logits = rank_regions(index, logits, count)
    results = []
    for region in regions:
        image_index = int(index.image_indices[region])
        width, height = index.image_sizes[image_index].tolist()
        box, score = index.boxes[region].numpy().copy(), float(logits[region].sigmoid())
        results.append(SearchResult(index.paths[image_index], box, score, (width, height)))
    return results
