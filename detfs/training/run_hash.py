"""The hash that identifies a base training run, and so its checkpoint."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace

from detfs.data.images import get_image_path
from detfs.settings import Settings, format_component
from detfs.training.data_loader import TrainingView


def compute_run_hash(
    settings: Settings,
    backbone_checksum: str | None,
    classes: list[str],
    views: Sequence[TrainingView],
) -> str:
    """Hash the settings that affect the weights, the labels, and the identity of each image."""
    training = asdict(settings.train) | {"workers": None, "checkpoint_seconds": None}
    backbone = replace(settings.backbone, folder=None), backbone_checksum
    configuration = settings.seed, backbone, settings.network, training, classes
    components = [format_component(value) for value in vars(settings.components).values()]
    digest = hashlib.sha256(ascii((configuration, settings.loss, components)).encode())
    for view in views:
        image, path = view.scaled, get_image_path(view.original)
        image_identity: tuple[str, int] | str
        if path is not None and image.domain_shift is None:
            image_identity = path.name, path.stat().st_size  # avoids reading every file
        else:
            image_identity = view.compute_cache_key("")
        digest.update(ascii((image_identity, view.size)).encode())
        digest.update(image.boxes.tobytes() + image.labels.tobytes() + image.ignored.tobytes())
    return digest.hexdigest()[:16]
