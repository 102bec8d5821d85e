import json

import pytest
import torch
from PIL import Image

WORDS = ["<pad>", "<unk>", "a", "photo", "of", "dent", "rust", "scratch", "wall"]


def write_tiny_siglip(path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import SiglipConfig, SiglipModel

    sizes = {"hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(WORDS), "max_position_embeddings": 8, "projection_size": 16}
    text |= {"bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    config = SiglipConfig(
        text_config=sizes | text, vision_config=sizes | {"image_size": 64, "patch_size": 8}
    )
    SiglipModel(config).save_pretrained(path)
    tokenizer = Tokenizer(models.WordLevel(dict(map(reversed, enumerate(WORDS))), "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path / "tokenizer.json"))


def write_tiny_sam(path):
    from transformers import Sam2Config, Sam2Model

    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "blocks_per_stage": [1, 1, 1, 1],
        "embed_dim_per_stage": [8, 16, 32, 64],
        "global_attention_blocks": [],
    }
    vision = {"backbone_channel_list": [64, 32, 16, 8], "fpn_hidden_size": 32}
    torch.manual_seed(0)
    config = Sam2Config(
        vision_config=vision | {"backbone_config": backbone},
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2},
    )
    Sam2Model(config).save_pretrained(path)


@pytest.fixture(autouse=True)
def tiny_checkpoints(build_shared_file, monkeypatch, tmp_path):
    """Substitutes small random models for SigLIP and SAM, and runs the test in `tmp_path`."""
    monkeypatch.setenv("DETFS_SIGLIP", str(build_shared_file("siglip/tiny", write_tiny_siglip)))
    monkeypatch.setenv("DETFS_SAM", str(build_shared_file("sam/tiny", write_tiny_sam)))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def image_directory(make_dataset, tmp_path):
    """Three unlabeled images of plates."""
    (directory := tmp_path / "images").mkdir()
    for index, image in enumerate(make_dataset(3).images):
        Image.fromarray(image.source).resize((160, 120)).save(directory / f"{index}.png")
    return directory


@pytest.fixture
def stroke_file(tmp_path):
    """A triangle and a line across it."""
    drawing = [[[0, 100, 50, 0], [80, 80, 0, 80]], [[20, 80], [50, 50]]]
    (path := tmp_path / "triangle.ndjson").write_text(json.dumps({"drawing": drawing}) + "\n")
    return path
