"""Training the image enhancer to invert the target domain's photometric models."""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from detfs.adaptation.photometric_model import (
    FloatArray,
    PhotometricModel,
    normalize_pixels,
    sample_photometric_model,
)
from detfs.bundle.runtime import Runtime, use_seed
from detfs.data.pixels import Pixels
from detfs.data.resizing import resize_image
from detfs.modeling.enhancer import THUMBNAIL_SIZE, ImageEnhancer, estimate_noise_std
from detfs.training.loop import optimize_parameters

STEPS = 1200
LEARNING_RATE = 0.004
SHIFTED_BATCH_SIZE = 9
IDENTITY_BATCH_SIZE = 4  # unshifted images, so that the source domain stays unchanged
DETAIL_WEIGHT = 10  # absolute brightness is ambiguous, and matters less than contrast
REFERENCE_IMAGE_COUNT = 100  # source images that define the reference noise and correction
UNCORRECTED_FRACTION = 0.85  # of the reference images
CROP_SOURCE_SIZE = 96  # pixels; the source images are resized to this before cropping


def train_enhancer(
    source_images: Sequence[Pixels],
    photometric_models: Sequence[PhotometricModel],
    *,
    initial: ImageEnhancer | None,
    effort: float,
    seed: int,
    runtime: Runtime,
    log_dir: str | None,
    rng: np.random.Generator,
) -> ImageEnhancer:
    """Train a copy of `initial`, or a new enhancer."""
    with use_seed(seed):
        enhancer = (copy.deepcopy(initial) or ImageEnhancer()).to(runtime.device)

    def to_batch(images: Sequence[FloatArray]) -> Tensor:
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).to(runtime.device)

    def iter_reference_images() -> Iterator[Tensor]:
        for pixels in source_images[:REFERENCE_IMAGE_COUNT]:
            yield to_batch([normalize_pixels(pixels)])

    noise_stds = torch.cat([estimate_noise_std(image) for image in iter_reference_images()])
    enhancer.reference_noise_std.copy_(noise_stds.median())
    resized_images = [resize_image(pixels, (CROP_SOURCE_SIZE,) * 2) for pixels in source_images]

    def sample_crop() -> FloatArray:
        sides = rng.integers(round(0.6 * CROP_SOURCE_SIZE), CROP_SOURCE_SIZE + 1, 2)
        (height, width), (y, x) = sides, rng.integers(CROP_SOURCE_SIZE - sides + 1)
        pixels = resized_images[rng.integers(len(resized_images))][y : y + height, x : x + width]
        return normalize_pixels(resize_image(pixels, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)))

    def iter_batches() -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            crops = [sample_crop() for _ in range(SHIFTED_BATCH_SIZE + IDENTITY_BATCH_SIZE)]
            shifted_crops = [
                sample_photometric_model(photometric_models, rng).apply_gain_and_offset(crop)
                for crop in crops[:SHIFTED_BATCH_SIZE]
            ]
            yield to_batch(shifted_crops + crops[SHIFTED_BATCH_SIZE:]), to_batch(crops)

    def compute_losses(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        inputs, targets = batch
        error = enhancer.gain_offset_predictor(inputs) - targets
        gradient_error = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        return {"light": error.abs().mean(), "detail": DETAIL_WEIGHT * gradient_error}

    optimize_parameters(
        [(enhancer.parameters(), LEARNING_RATE)],
        iter_batches(),
        compute_losses,
        steps=math.ceil(STEPS * effort),
        runtime=runtime,
        name="restorer",  # as in the setting `adapt.restorer`
        log_dir=log_dir,
    )
    corrections = [
        enhancer.compute_correction(image).abs().mean() for image in iter_reference_images()
    ]
    enhancer.reference_correction.copy_(torch.stack(corrections).quantile(UNCORRECTED_FRACTION))
    return enhancer
