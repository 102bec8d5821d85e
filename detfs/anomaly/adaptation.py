"""Adapting the memory bank of good parts, and its threshold, to a target domain."""

import logging
import zlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import torch
import torch.nn.functional as F

from detfs.anomaly.coreset import CoresetBuilder
from detfs.anomaly.learning import learn_good_parts
from detfs.anomaly.threshold import choose_max_distance
from detfs.bundle.model import Model
from detfs.data.pixels import Pixels
from detfs.structures import ANOMALY_THRESHOLD, Dataset

log = logging.getLogger(__name__)

MAX_PAIR_COUNT = 16
EXCLUSION_SIZE = 5  # in tokens, around an anomalous one: a defect also changes its neighbors


@torch.no_grad()
def adapt_memory_bank(
    source_model: Model,
    model: Model,
    pairs: Iterable[tuple[Pixels, Pixels]],
    good: Dataset | None = None,
) -> Model:
    """Return the adapted `model` with a memory bank for the target domain, if it has a bank.

    With `good` parts of the target domain, the bank is learned from scratch. Otherwise it is
    extended from `pairs` of a source tile and that tile rendered as the target, neither enhanced.
    Only tokens that `source_model` passes are added, so no unlabeled defect becomes a good part.
    """
    if (bank := source_model.memory_bank) is None:
        return model
    if good is not None:
        learned = learn_good_parts(replace(model, memory_bank=None), good, extends_statistics=True)
        if learned.memory_bank is not None:
            return learned
    builder = CoresetBuilder(bank)
    for source, rendered in islice(pairs, MAX_PAIR_COUNT):
        source_tokens = source_model.extract_features(source_model.enhance_image(source)).tokens
        scores = bank.compute_scores(source_tokens[0])[None]
        is_good = F.max_pool2d(scores, EXCLUSION_SIZE, 1, EXCLUSION_SIZE // 2) < ANOMALY_THRESHOLD
        if is_good.any():
            tokens = model.extract_features(model.enhance_image(rendered)).tokens
            builder.add_image(tokens[is_good], zlib.crc32(rendered.tobytes()))
    max_distance = float(bank.max_distance)
    if len(distances := builder.compute_held_out_distances(fits_baseline=True)) > 1:
        max_distance = max(max_distance, choose_max_distance(distances, [], has_classes=True))
    log.warning(
        "The anomaly check was adapted on source images that were rendered as the target, so it "
        "may fail real good parts. Pass some as `good`, or measure it with `detfs calibrate`."
    )
    return replace(model, memory_bank=builder.build_bank(max_distance))
