"""RepMet's episodic evaluation.

An episode changes only the classifier, which does not affect the proposals. So the network runs
once per image, and episodes reuse the proposals' embeddings. A trainable backbone is the exception:
its episodes fine-tune the RoI head as `learn` does, and then embed their queries again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detfs.bundle.model import Model
from detfs.data.images import apply_exif_orientation, get_image_path, load_labeled_image
from detfs.data.merging import concatenate_datasets, remap_classes
from detfs.data.resizing import compute_input_size, get_image_size, resize_image, scale_boxes
from detfs.data.sampling import exclude_classes
from detfs.data.validation_issues import format_list
from detfs.errors import DatasetError
from detfs.evaluation.episode_sampling import Episode, sample_episodes
from detfs.fewshot.repmet_baseline import EPOCHS, RepMetLearner
from detfs.fewshot.support_set import SupportSet
from detfs.inference.postprocessing import classify_proposals
from detfs.inference.thread_pool import map_parallel
from detfs.metrics import voc
from detfs.metrics.episodic import (
    EpisodeOutcomes,
    EpisodicMetrics,
    compute_pooled_average_precision,
)
from detfs.modeling import box_ops
from detfs.modeling.backbones.frozen_vit import PATCH
from detfs.modeling.faster_rcnn import Candidates
from detfs.modeling.pyramid_rcnn import match_proposals
from detfs.modeling.targets import IGNORED, Targets
from detfs.structures import Dataset, LabeledImage
from detfs.training.imprinting import imprint_supports
from detfs.training.loop import optimize_parameters, track_progress

LEARNING_RATE = 1e-3
BATCHES_PER_EPOCH = 5


@dataclass(frozen=True)
class _EmbeddedImage:
    """The cached network output for one image."""

    original: LabeledImage
    ground_truth: LabeledImage  # in input pixels
    proposals: Candidates  # with embeddings in half precision
    support_embeddings: Tensor  # (N, D) one for each ground-truth box


@torch.no_grad()
def evaluate_episodes(
    model: Model,
    dataset: Dataset,
    supports: Dataset | None,
    *,
    count: int,
    ways: int,
    shots: Sequence[int],
    queries: int,
) -> list[EpisodicMetrics]:
    """Evaluate each value of `shots` on the same episodes without and with fine-tuning."""
    first_support_index = None
    if supports is not None:
        image_paths = [
            {path.resolve() for path in map(get_image_path, split.images) if path}
            for split in (dataset, supports)
        ]
        if shared_paths := sorted(image_paths[0] & image_paths[1]):
            raise DatasetError(
                f"{supports.origin} has images that are also queries: "
                f"{format_list(shared_paths, 3)}. "
                "Pass other `supports`, or none to sample both from one dataset."
            )
        first_support_index, dataset = len(dataset.images), concatenate_datasets(dataset, supports)
    dataset = exclude_classes(remap_classes(dataset, model.classes), model.classes)
    model = model.drop_classes()
    dataset = replace(dataset, images=[apply_exif_orientation(image) for image in dataset.images])
    episodes_by_shots = {
        shot_count: sample_episodes(
            dataset,
            count=count,
            ways=ways,
            shots=shot_count,
            queries=queries,
            rng=np.random.default_rng([model.settings.seed, shot_count]),
            first_support_index=first_support_index,
        )
        for shot_count in shots
    }
    used_indices = {
        image_index
        for episodes in episodes_by_shots.values()
        for episode in episodes
        for image_index in (*episode.queries, *(image for image, _ in episode.supports))
    }
    embedded_images = map_parallel(
        partial(_embed_image, model), (dataset.images[image_index] for image_index in used_indices)
    )
    images = dict(
        zip(used_indices, track_progress(embedded_images, "images", len(used_indices)), strict=True)
    )

    rows = []
    for shot_count, episodes in episodes_by_shots.items():
        generator = torch.Generator().manual_seed(model.settings.seed)
        episode_results = [
            _run_episode(model, episode, images, generator)
            for episode in track_progress(episodes, f"{shot_count}-shot")
        ]
        for is_finetuned, outcomes in zip(
            (False, True), zip(*episode_results, strict=True), strict=True
        ):
            strict, lenient = (
                compute_pooled_average_precision(outcomes, lenient=is_lenient)
                for is_lenient in (False, True)
            )
            rows.append(EpisodicMetrics(shot_count, is_finetuned, strict, lenient))
    return rows


@torch.no_grad()
def _embed_image(model: Model, original: LabeledImage) -> _EmbeddedImage:
    pixels, image = load_labeled_image(original)
    size = compute_input_size(
        get_image_size(pixels), token_count=model.scale.tokens, patch_size=PATCH
    )
    ground_truth = replace(image, boxes=scale_boxes(image.boxes, get_image_size(pixels), size))
    features = model.extract_features(model.enhance_image(resize_image(pixels, size))).to(
        model.runtime.device
    )
    network, boxes = model.network, torch.from_numpy(ground_truth.boxes).to(model.runtime.device)
    with model.runtime.autocast():
        candidates = network(features, count=model.settings.predict.proposals)
        ranked_boxes = candidates.boxes[0, candidates.quality[0].argsort(descending=True)]
        embeddings = network.embed_boxes(features, match_proposals(ranked_boxes, boxes)[None])[0]
    candidates = replace(candidates, embeddings=candidates.embeddings.half())
    return _EmbeddedImage(original, ground_truth, candidates, embeddings)


def _run_episode(
    model: Model, episode: Episode, images: dict[int, _EmbeddedImage], generator: torch.Generator
) -> tuple[EpisodeOutcomes, EpisodeOutcomes]:
    """Return the episode's outcomes before and after fine-tuning."""
    supports = [(images[image_index], box_index) for image_index, box_index in episode.supports]
    queries = [images[image_index] for image_index in episode.queries]
    labels = [
        episode.classes.index(image.ground_truth.labels[box_index]) for image, box_index in supports
    ]
    if not model.has_frozen_backbone:
        return _run_pyramid_episode(model, episode, supports, labels, queries)
    embeddings = torch.stack([image.support_embeddings[box_index] for image, box_index in supports])
    imprint_supports(model.network, embeddings, torch.tensor(labels))
    model.network.classifier.project_representatives()

    before = _score_queries(model, np.array(episode.classes), queries)
    _finetune_representatives(model, supports, labels, generator)
    return before, _score_queries(model, np.array(episode.classes), queries)


def _run_pyramid_episode(
    model: Model,
    episode: Episode,
    supports: Sequence[tuple[_EmbeddedImage, int]],
    labels: Sequence[int],
    queries: Sequence[_EmbeddedImage],
) -> tuple[EpisodeOutcomes, EpisodeOutcomes]:
    """Learn a copy of the network from the `supports`. Their images' other objects are ignored."""
    support_images = []
    for (image, box_index), label in zip(supports, labels, strict=True):
        pixels, loaded = load_labeled_image(image.original)
        ignored = np.arange(len(loaded.boxes)) != box_index
        box_labels = np.full_like(loaded.labels, label)
        support_images.append(
            replace(loaded, source=pixels, domain_shift=None, labels=box_labels, ignored=ignored)
        )
    model = replace(model.drop_classes(), settings=replace(model.settings, log_dir=None))
    rng, classes = np.random.default_rng(model.settings.seed), np.array(episode.classes)
    dataset = Dataset(classes=list(map(str, episode.classes)), images=support_images)
    learner = RepMetLearner(model, SupportSet(model, dataset, complete=False, rng=rng))
    learner.solve()
    before = _score_queries(model, classes, queries)
    learner.finetune(rng)
    queries = [_embed_image(model, image.original) for image in queries]
    return before, _score_queries(model, classes, queries)


def _finetune_representatives(
    model: Model,
    supports: Sequence[tuple[_EmbeddedImage, int]],
    labels: Sequence[int],
    generator: torch.Generator,
) -> None:
    """Train the representatives on the support images, ignoring their other objects."""
    classifier, columns = model.network.classifier, []
    for (image, box_index), label in zip(supports, labels, strict=True):
        gt_labels = torch.full((len(image.ground_truth.boxes),), IGNORED)
        gt_labels[box_index] = label
        targets = Targets.from_sequences(
            [torch.from_numpy(image.ground_truth.boxes)], [gt_labels], 1
        ).to(model.runtime.device)
        boxes = torch.cat([image.proposals.boxes, targets.boxes[:, box_index, None]], dim=1)
        embeddings = torch.cat(
            [image.proposals.embeddings[0], image.support_embeddings[box_index, None]]
        )
        target_labels, weights = targets.assign_labels(
            *targets.match_boxes(boxes), background_label=classifier.class_count
        )
        columns.append((embeddings, target_labels[0], weights[0]))
    embeddings, target_labels, weights = map(torch.cat, zip(*columns, strict=True))

    def compute_losses(rows: Tensor) -> dict[str, Tensor]:
        return classifier.compute_losses(embeddings[rows], target_labels[rows], weights[rows])

    orders = (torch.randperm(len(target_labels), generator=generator) for _ in range(EPOCHS))
    optimize_parameters(
        [([classifier.representatives], LEARNING_RATE)],
        (rows for order in orders for rows in order.tensor_split(BATCHES_PER_EPOCH)),
        compute_losses,
        steps=EPOCHS * BATCHES_PER_EPOCH,
        runtime=model.runtime,
        name="episode",
        log_dir=None,
    )


def _score_queries(
    model: Model, classes: NDArray[np.int64], queries: Sequence[_EmbeddedImage]
) -> EpisodeOutcomes:
    scores, outcomes, gt_count = [], [], 0
    for image in queries:
        embeddings = image.proposals.embeddings.float()
        proposals, ground_truth = (
            replace(image.proposals, embeddings=embeddings),
            image.ground_truth,
        )
        (detections,) = classify_proposals(
            model.network, proposals, nms_iou=model.settings.predict.nms_iou
        )
        detections = detections.select_boxes(
            detections.scores.argsort(descending=True, stable=True)
        )
        is_same_class = classes[detections.labels.numpy(), None] == ground_truth.labels
        ious = (
            box_ops.compute_iou(
                detections.boxes[:, None], torch.from_numpy(ground_truth.boxes)
            ).numpy()
            * is_same_class
        )
        scores.append(detections.scores.numpy())
        outcomes.append(voc.match_detections(ious, ground_truth.ignored, 0.5))
        gt_count += int((np.isin(ground_truth.labels, classes) & ~ground_truth.ignored).sum())
    return EpisodeOutcomes(np.concatenate(scores), np.concatenate(outcomes), gt_count)
