"""Train the shipped class-map heads on episodes. detfs/weights/README.md has the command."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from detfs import Detector, read_dataset
from detfs.bundle.runtime import use_seed
from detfs.bundle.shipped_heads import CLASS_MAP_HEADS_PATH, read_supported_backbones
from detfs.cli.main import run_with_error_handling
from detfs.data.images import load_labeled_image
from detfs.modeling.backbones.frozen_vit import FrozenViT
from detfs.modeling.class_maps.heads import ClassMapHeads
from detfs.modeling.class_maps.solver import SolverConfig
from detfs.modeling.targets import IGNORED
from detfs.structures import Dataset
from detfs.training.episodic.domains import Domain, Sample
from detfs.training.episodic.episodes import EpisodeSampler
from detfs.training.episodic.trainer import EpisodicConfig, train_heads

# The novel classes of VOC split 1, under VOC's and COCO's names. Their boxes are ignored regions.
HELD_OUT_CLASSES = ["bird", "bus", "cow", "motorbike", "motorcycle", "sofa", "couch"]
SYNTHETIC_PROBABILITY, VOC_PROBABILITY, COCO_PROBABILITY = 0.35, 0.2125, 0.0375
DOMAIN_SIZE_EXPONENT = 0.25  # the other sets are sampled by their box counts to this power


def load_domain(datasets: Iterable[Dataset]) -> Domain:
    samples = []
    for dataset in datasets:
        is_held_out = np.isin(dataset.classes, HELD_OUT_CLASSES)
        for pixels, image in map(load_labeled_image, dataset.images):
            labels = np.where(image.ignored | is_held_out[image.labels], IGNORED, image.labels)
            samples.append(Sample(pixels, image.boxes, labels))
    return Domain(samples)


def train_class_maps(arguments: argparse.Namespace) -> int:
    model = Detector.pretrained(device=arguments.device).model
    assert isinstance(model.backbone, FrozenViT)
    with use_seed(arguments.seed):
        heads = ClassMapHeads().to(model.runtime.device)
    if arguments.initial_weights:
        heads.load_state_dict(load_file(arguments.initial_weights))
    files = sorted(arguments.data.glob("pretraining/*/labels.json"))
    domains = [load_domain([read_dataset(file)]) for file in files]
    weights = np.array([len(domain.labels) for domain in domains]) ** DOMAIN_SIZE_EXPONENT
    fixed = [COCO_PROBABILITY, VOC_PROBABILITY, SYNTHETIC_PROBABILITY]
    domains += [
        load_domain(read_dataset(arguments.data / "coco", split=s) for s in ("train", "val")),
        load_domain([read_dataset(arguments.data / "voc07", split="train")]),
    ]
    probabilities = [*(weights / weights.sum() * (1 - sum(fixed))), *fixed]
    train_heads(
        heads,
        model.backbone,
        EpisodeSampler(domains, probabilities, query_count=20, seed=arguments.seed),
        solver=SolverConfig(model.settings.network.modes),
        config=EpisodicConfig(
            arguments.steps,
            episodes_per_batch=arguments.episodes_per_batch,
            worker_count=arguments.workers,
            seed=arguments.seed,
        ),
        runtime=model.runtime,
        log_dir=arguments.log_dir,
    )
    state = {name: tensor.half().contiguous() for name, tensor in heads.state_dict().items()}
    save_file(state, arguments.out, read_supported_backbones())
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has pretraining/, voc07/ and coco/")
    parser.add_argument("--out", type=Path, default=CLASS_MAP_HEADS_PATH)
    parser.add_argument("--initial-weights", type=Path, help="heads to continue from")
    parser.add_argument("--steps", type=int, default=2_700)
    parser.add_argument("--episodes-per-batch", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0, help="processes that render episodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--log-dir", help="for TensorBoard")
    sys.exit(run_with_error_handling(lambda: train_class_maps(parser.parse_args())))
