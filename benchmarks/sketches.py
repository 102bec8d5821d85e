"""Sketch-based retrieval on VOC split 1, with an ablation of the losses.

The gallery is the first 20 objects of each class in VOC's validation images. `novel` trains on the
base classes, and queries with all sketches of the five novel ones. `base` is for choosing settings:
it omits the novel classes, and holds out a third of the base classes at a time.
"""

import argparse
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from protocols import Protocol, build_parser
from siglip_cache import cache_siglip_tokens
from tables import Table

from detfs.data.sampling import exclude_classes
from detfs.prompts.doodle import samples
from detfs.prompts.doodle.samples import Samples
from detfs.prompts.doodle.training import (
    DoodleConfig,
    LossName,
    compute_retrieval_map,
    embed_samples,
    initialize_network,
    train_doodle_network,
)
from detfs.prompts.queries import EXPANSION_COUNT, embed_random_doodles, expand_query
from detfs.prompts.siglip import SiglipEncoder, load_siglip
from detfs.structures import Dataset

GALLERY_OBJECTS_PER_CLASS = 20
FOLD_COUNT = 3
ABLATIONS: list[tuple[LossName, ...]] = [
    ("triplet",),
    ("domain",),
    ("semantic",),
    ("triplet", "domain"),
    ("triplet", "semantic"),
    ("triplet", "domain", "semantic"),
]


def select_objects(dataset: Dataset, count: int) -> Dataset:
    """Ignore all but the first `count` objects of each class."""
    counts, images = np.zeros(len(dataset.classes), int), []
    for image in dataset.images:
        ignored = image.ignored.copy()
        for index in np.flatnonzero(~ignored):
            counts[image.labels[index]] += 1
            ignored[index] = counts[image.labels[index]] > count
        images.append(replace(image, ignored=ignored))
    return replace(dataset, images=images)


def select_samples(source: Samples, names: Collection[str]) -> Samples:
    rows = [row for row, name in enumerate(source.names) if name in names]
    return replace(
        source,
        image_indices=source.image_indices[rows],
        coverage=source.coverage[rows],
        embeddings=source.embeddings[rows],
        names=[source.names[row] for row in rows],
    )


def iter_embeddings(
    encoder: SiglipEncoder,
    training: tuple[Samples, Samples],
    test: tuple[Samples, Samples],
    seeds: list[int],
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yield each method's name, queries and gallery. Each pair is sketches, then photos."""
    queries, gallery = (side.embeddings for side in test)
    centered = gallery - gallery.mean(0)
    yield "Frozen", queries, gallery
    yield "Frozen, each side centered", queries - queries.mean(0), centered
    yield "Frozen, minus random doodles", queries - embed_random_doodles(encoder), centered
    sketch_mean, photo_mean = (side.embeddings.mean(0) for side in training)
    yield "Frozen, minus the training means", queries - sketch_mean, gallery - photo_mean
    networks = [("Encoders, before gradient steps", initialize_network(*training))]
    for losses in ABLATIONS:
        for seed in seeds:
            network = train_doodle_network(encoder, *training, DoodleConfig(losses, seed=seed))
            networks.append((", ".join(losses), network))
    for name, network in networks:
        queries = embed_samples(network.sketch_encoder, test[0])
        yield name, queries, embed_samples(network.photo_encoder, test[1])


def measure_retrieval(encoder: SiglipEncoder, arguments: argparse.Namespace) -> Table:
    protocol, table = Protocol.from_case("voc07_split1", arguments), Table("Method")
    novel_classes, dataset = protocol.read_labels("val").classes, protocol.read_split("train")
    dataset = select_objects(exclude_classes(dataset, novel_classes), arguments.boxes)
    photos = samples.encode_photos(encoder, dataset)
    files = samples.find_sketch_files(arguments.data / "sketches")
    base_files = [file for file in files if file[0] in photos.names]
    sketches = samples.encode_sketches(encoder, base_files, arguments.shots)
    dataset = select_objects(protocol.read_split("val"), GALLERY_OBJECTS_PER_CLASS)
    gallery = samples.encode_photos(encoder, dataset)
    if arguments.table == "novel":
        novel_names = set(map(samples.get_canonical_name, novel_classes))
        folds = [samples.encode_sketches(encoder, [f for f in files if f[0] in novel_names], None)]
    else:
        gallery, names = select_samples(gallery, photos.names), sorted(set(sketches.names))
        folds = [select_samples(sketches, names[i::FOLD_COUNT]) for i in range(FOLD_COUNT)]
    for fold in folds:
        training_names = set(photos.names) - set(fold.names)
        training = select_samples(sketches, training_names), select_samples(photos, training_names)
        for name, queries, rows in iter_embeddings(
            encoder, training, (fold, gallery), arguments.seeds
        ):
            matches = rows[(queries @ F.normalize(rows).T).topk(EXPANSION_COUNT).indices]
            columns = {"mAP": queries, "With query expansion": expand_query(queries, matches)}
            for column, vectors in columns.items():
                value = compute_retrieval_map(vectors, fold.names, rows, gallery.names)
                table.add(name, {column: value})
    return table


def main() -> None:
    parser = build_parser(__doc__, tables=["novel", "base"])
    parser.add_argument("--shots", type=int, help="training sketches of each file (default: all)")
    parser.add_argument("--boxes", type=int, default=100, help="training objects of each class")
    arguments = parser.parse_args()
    with cache_siglip_tokens(arguments.work):
        print(measure_retrieval(load_siglip(torch.device("cpu")), arguments))


if __name__ == "__main__":
    main()
