"""SigLIP 2 (Tschannen et al. 2025): texts and image regions in one embedding space."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.data.pixels import Pixels
from detfs.data.resizing import resize_image
from detfs.errors import ConfigError, ModelError
from detfs.modeling.class_maps.features import compute_cell_coverage
from detfs.prompts.checkpoints import SIGLIP, find_checkpoint, load_pretrained

PHOTO_TEMPLATE = "a photo of a {}."
TEXTS_PER_BATCH = 16
MIN_COVERAGE = 1e-30  # bounds the logarithm for tokens outside a region


class SiglipEncoder:
    """Every region of an image is pooled from one forward pass. All results are on the CPU."""

    def __init__(self, network: Any, directory: Path) -> None:
        self._network, self._directory = network, directory
        self._text_embeddings: dict[str, Tensor] = {}
        self.input_side: int = network.config.vision_config.image_size
        self.width: int = network.config.vision_config.hidden_size
        self.logit_scale = float(network.logit_scale.exp())
        self.logit_bias = float(network.logit_bias)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights by their file, which is too large to hash on each use."""
        status = (self._directory / "model.safetensors").stat()
        return f"{self._directory} {status.st_size} {status.st_mtime_ns}"

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        path = self._directory / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises no subclass.
            raise ModelError(f"{path} is corrupt ({error}). Download it again.") from error
        length = self._network.config.text_config.max_position_embeddings
        tokenizer.enable_padding(length=length)  # The model pools the last position.
        tokenizer.enable_truncation(length)
        return tokenizer

    @torch.no_grad()
    def embed_names(self, names: Sequence[str]) -> Tensor:
        """Return (N, D) unit vectors for photos of `names`. Underscores are read as spaces."""
        texts = [_format_prompt(name) for name in names]
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._text_embeddings]
        for start in range(0, len(new_texts), TEXTS_PER_BATCH):
            batch = new_texts[start : start + TEXTS_PER_BATCH]
            token_ids = [encoding.ids for encoding in self._tokenizer.encode_batch(batch)]
            output = self._network.text_model(torch.tensor(token_ids, device=self._network.device))
            embeddings = F.normalize(output.pooler_output.float().cpu(), dim=1)
            self._text_embeddings.update(zip(batch, embeddings, strict=True))
        return torch.stack([self._text_embeddings[text] for text in texts])

    @torch.no_grad()
    def extract_tokens(self, pixels: Pixels) -> Tensor:
        """Return the (H, W, D) tokens of an image, which is resized to a square."""
        resized = torch.tensor(resize_image(pixels, (self.input_side, self.input_side)))
        inputs = resized.to(self._network.device).permute(2, 0, 1)[None] / 127.5 - 1
        tokens: Tensor = self._network.vision_model(inputs).last_hidden_state[0]
        return tokens.unflatten(0, (round(len(tokens) ** 0.5), -1)).float().cpu()

    @torch.no_grad()
    def pool_regions(self, tokens: Tensor, coverage: Tensor) -> Tensor:
        """Return (R, D) unit vectors: the model's attention pooling, within each region.

        `coverage` is the (R, H, W) fraction of each of the (H, W, D) `tokens` in each region.
        """
        head, device = self._network.vision_model.head, self._network.device
        keys = tokens.flatten(0, 1)[None].to(device)
        probes = head.probe.expand(-1, len(coverage), -1)
        bias = coverage.flatten(1).clamp_min(MIN_COVERAGE).log().to(device)
        pooled = head.attention(probes, keys, keys, attn_mask=bias, need_weights=False)[0][0]
        return self._project(pooled)

    @torch.no_grad()
    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return (H, W, D) unit vectors: `pool_regions` for regions of one token each."""
        attention = self._network.vision_model.head.attention
        weight, bias = attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2]
        return self._project(attention.out_proj(F.linear(tokens.to(weight.device), weight, bias)))

    def _project(self, pooled: Tensor) -> Tensor:
        head = self._network.vision_model.head
        return F.normalize(pooled + head.mlp(head.layernorm(pooled)), dim=-1).float().cpu()


def compute_token_coverage(tokens: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the (R, H, W) fraction of each token inside (R, 4) `boxes` of an image of `size`."""
    height, width, _ = tokens.shape
    scale = boxes.new_tensor([width / size[0], height / size[1]] * 2)
    return compute_cell_coverage(boxes * scale, (height, width), stride=1)


def _format_prompt(name: str) -> str:
    if not (words := name.replace("_", " ").lower().split()):
        raise ConfigError(f"Invalid name or text {name!r}: expected at least one word.")
    return PHOTO_TEMPLATE.format(" ".join(words)).encode(errors="replace").decode()


def load_siglip(device: torch.device) -> SiglipEncoder:
    """Return the encoder, which is loaded once for each process."""
    return _load_siglip(find_checkpoint(SIGLIP), device)


@lru_cache(maxsize=1)
def _load_siglip(directory: Path, device: torch.device) -> SiglipEncoder:
    return SiglipEncoder(load_pretrained("SiglipModel", directory).to(device), directory)
