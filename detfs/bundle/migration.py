"""Upgrading the metadata and tensors of older model files to the current format.

| Version | Change |
|---|---|
| 2 | The image enhancer and `backbone.trainable` |
| 3 | `network.classifier` |
| 4 | Per-class calibration, the OOD scorer and embedded replay crops |
| 5 | `kind` in every file; the crops file, `preset_settings`, `category_ids`, image statistics |
| 5 | Tensor keys, which are attribute names, were renamed |

A field or tensor that an older file lacks takes its default, and needs no step here.
"""

from typing import Any

from torch import Tensor

from detfs.config import get_preset_settings

FORMAT_VERSION = 5
VERSION_3_DEFAULT_THRESHOLD = 0.3

# From the tensor keys of versions 1 to 4 to those of version 5.
RENAMED_KEYS = {
    "memory.crops": "crops.records",
    "memory.jpegs": "crops.jpegs",
    "memory.boxes": "crops.boxes",
    "memory.fingerprints": "replay_buffer.fingerprints",
}
# These two apply to each dot-separated component of any other key.
RENAMED_DETECTOR_ATTRIBUTES = {
    "familiar": "base_prototypes",
    "untrained": "is_imprinted",
    "proposals": "rpn",
    "likeness_head": "similarity_head",
    "detail": "residual_weight",
    "familiarity": "ood_scorer",
    "examples": "support_embeddings",
    "pictures": "image_ids",
    "outsiders": "negative_prototypes",
    "blanks": "blank_prototypes",
    "scenes": "image_embeddings",
    "restorer": "enhancer",
    "usual_noise": "reference_noise_std",
    "usual_change": "reference_correction",
    "leveller": "gain_offset_predictor",
    "local": "local_encoder",
    "whole": "global_encoder",
}
RENAMED_CLASSIFIER_ATTRIBUTES = {
    "familiar": "base_prototypes",
    "detail": "residual_weight",
    "logarithm": "log_scale",
    "blend": "aggregation_weights",
    "sharpness": "similarity_affine",
    "judge": "relation_head",
    "of_class": "class_projection",
    "of_query": "query_projection",
    "of_product": "product_projection",
    "rates": "learning_rates",
}


def migrate_file(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Upgrade `metadata` and `tensors` in place. Both are still unvalidated."""
    version = metadata["format_version"]
    if version < 4:
        _unset_default_threshold(metadata)
    if version < 5:
        metadata.setdefault("kind", "detector")
        _infer_preset_settings(metadata)
        _rename_tensors(tensors, is_classifier=metadata["kind"] == "classifier")


def _unset_default_threshold(metadata: dict[str, Any]) -> None:
    """Left set, the old default would override the threshold of each class that is added later."""
    match metadata:
        case {"settings": {"predict": {"threshold": threshold} as predict_settings}}:
            if threshold == VERSION_3_DEFAULT_THRESHOLD:
                predict_settings["threshold"] = None


def _infer_preset_settings(metadata: dict[str, Any]) -> None:
    """Without its custom preset, a trainable backbone needs the learning rates of `paper`."""
    match metadata:
        case {"settings": {"backbone": {"trainable": True}}}:
            metadata["preset_settings"] = get_preset_settings("paper")


def _rename_tensors(tensors: dict[str, Tensor], *, is_classifier: bool) -> None:
    attributes = RENAMED_CLASSIFIER_ATTRIBUTES if is_classifier else RENAMED_DETECTOR_ATTRIBUTES
    for old_key in list(tensors):
        key = ".".join(attributes.get(name, name) for name in old_key.split("."))
        tensors[RENAMED_KEYS.get(old_key, key)] = tensors.pop(old_key)
