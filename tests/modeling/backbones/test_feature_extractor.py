from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from detfs import Classifier, Detector
from detfs.bundle.model import load_frozen_backbone
from detfs.config import compose_settings
from detfs.errors import ModelError
from detfs.modeling.backbones.feature_extractor import FrozenExtractor
from detfs.modeling.backbones.frozen_vit import PATCH, is_optimized_backbone


@pytest.fixture
def write_backbone(tmp_path, monkeypatch):
    """Writes random weights for a timm architecture, and returns the model that has them."""
    monkeypatch.setenv("DETFS_BACKBONE", str(tmp_path))

    def write(architecture):
        torch.manual_seed(0)
        network = timm.create_model(architecture).eval()
        save_file(network.state_dict(), tmp_path / "model.safetensors")
        return network

    return write


def load_backbone(architecture, *overrides, dtype=torch.float32):
    overrides = [f"backbone.name=timm/{architecture}", *overrides]
    settings = compose_settings("default", overrides=overrides)
    return load_frozen_backbone(settings, dtype=dtype, checksum=None)


class AveragePooling(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.pool = nn.AvgPool2d(stride)

    def forward(self, images):
        return [self.pool(images)]


@pytest.mark.parametrize("architecture", ["test_vit", "test_convnext", "test_mambaout"])
def test_last_block_matches_timm_features(write_backbone, architecture):
    network = write_backbone(architecture)
    pixels = torch.tensor([200, 90, 30], dtype=torch.uint8).expand(1, 10 * PATCH, 10 * PATCH, 3)
    mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    images = ((pixels[:, :1, :1] / 255 - mean) / std).expand(1, 160, 160, 3).permute(0, 3, 1, 2)
    is_plain = architecture == "test_vit"
    (feature_map,) = network.forward_intermediates(
        images, 1, norm=is_plain, intermediates_only=True
    )
    corner = feature_map[0, :, 0, 0]

    backbone = load_backbone(architecture, f"backbone.blocks={[] if is_plain else [2, 3, 4]}")

    tokens = backbone(pixels).tokens
    assert tokens.shape == (1, 10, 10, 3 * len(corner))
    expected = nn.functional.layer_norm(corner, corner.shape)
    torch.testing.assert_close(tokens[0, 0, 0, -len(corner) :], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("stride", "fixed_size"), [(8, None), (32, None), (16, (64, 96))])
@pytest.mark.parametrize("grid", [(1, 1), (7, 19)])
def test_frozen_extractor_keeps_token_positions(stride, fixed_size, grid):
    backbone = FrozenExtractor(
        extractor=AveragePooling(stride), checksum="", dtype=torch.float32, fixed_size=fixed_size
    )
    is_red = (torch.arange(grid[0]) >= 4)[:, None] & (torch.arange(grid[1]) >= 16)
    colors = torch.where(is_red[..., None], torch.tensor([255, 0, 0]), torch.tensor([0, 0, 255]))
    pixels = colors.repeat_interleave(PATCH, 0).repeat_interleave(PATCH, 1).byte()

    tokens = backbone(pixels[None]).tokens[0]

    assert torch.equal(tokens[..., 0] > tokens[..., 2], is_red)


def test_fingerprint_changes_with_extractor_code():
    fingerprints = {
        FrozenExtractor(
            extractor=AveragePooling(stride), checksum="", dtype=torch.float32
        ).fingerprint
        for stride in (8, 8, 16)
    }

    assert len(fingerprints) == 2


@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet"])
def test_model_on_timm_backbone_trains_learns_and_reloads(
    write_backbone, architecture, make_dataset, tmp_path
):
    write_backbone(architecture)
    overrides = [f"backbone.name=timm/{architecture}", "train.tokens=48", "train.epochs=1"]
    overrides += ["network.neck_width=16", "network.map_channels=8", "network.head_width=16"]
    Detector.train(make_dataset(2), overrides=overrides).save(tmp_path / "base")
    detector = Detector.load(tmp_path / "base", overrides=["learn.tokens=48", "learn.effort=0.005"])
    pixels = make_dataset(1, seed=2).images[0].source

    detector.learn(replace(make_dataset(1, seed=1), classes=["a", "b", "c"]), only_new=True)
    detector.save(tmp_path / "novel")

    expected = detector.predict(pixels, threshold=0)
    actual = Detector.load(tmp_path / "novel").predict(pixels, threshold=0)
    assert len(expected) and np.array_equal(actual.scores, expected.scores)
    assert Classifier.load(tmp_path / "base").model.encoder.dim == detector.model.backbone.width


def test_load_rejects_checkpoint_with_missing_tensor(write_backbone, tmp_path):
    write_backbone("test_convnext")
    weights = load_file(tmp_path / "model.safetensors", backend="pread")
    del weights["stem.0.bias"]
    save_file(weights, tmp_path / "model.safetensors")

    with pytest.raises(ModelError, match="corrupt, or has another architecture"):
        load_backbone("test_convnext")


def test_load_rejects_invalid_blocks_before_download(monkeypatch):
    monkeypatch.setenv("DETFS_BACKBONE", "absent")

    with pytest.raises(ModelError, match="stages 1 to 4"):
        load_backbone("test_convnext", "backbone.blocks=[4,8,12]")


def test_only_dinov2_with_registers_uses_optimized_transformer():
    assert is_optimized_backbone("timm/vit_base_patch14_reg4_dinov2.lvd142m")
    assert not is_optimized_backbone("timm/vit_small_patch14_dinov2.lvd142m")
    assert not is_optimized_backbone("timm/vit_giant_patch14_reg4_dinov2.lvd142m")
