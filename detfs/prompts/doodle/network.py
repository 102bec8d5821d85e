"""The sketch and photo encoders, and their file."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detfs.bundle.tensor_file import read_tensor_file, write_tensor_file
from detfs.data.pixels import Pixels
from detfs.errors import ModelError
from detfs.prompts.siglip import MIN_COVERAGE, SiglipEncoder

ATTENTION_SCALE = 10.0  # converts cosines to logits
MIN_NORM = 1e-3  # bounds the gradient for a sample that equals the mean of its domain


class AttentionEncoder(nn.Module):
    """Mixes a region's frozen embedding with the attention-weighted mean of its token embeddings.

    A token's attention depends on its similarity to the region, and not on learned templates,
    which select the parts of the training classes and lower the accuracy on all others.
    """

    mean: Tensor  # of the domain's region embeddings
    token_mean: Tensor  # of the domain's averaged token embeddings
    whitening: Tensor  # attenuates the directions of within-class variance

    def __init__(self, *, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("token_mean", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.query_weights = nn.Parameter(torch.zeros(3))  # The attention starts uniform.
        self.token_weight = nn.Parameter(torch.tensor(0.5))
        self.channel_gains = nn.Parameter(torch.zeros(width))  # logarithms

    def compute_attention(self, tokens: Tensor, coverage: Tensor, embeddings: Tensor) -> Tensor:
        """Return (R, H * W) weights that sum to 1 within each region."""
        queries = [
            _normalize(embeddings - self.mean),
            _normalize(average_tokens(tokens, coverage) - self.token_mean),
            self.token_mean.expand_as(embeddings),
        ]
        query = torch.stack(queries, dim=2) @ self.query_weights
        logits = ATTENTION_SCALE * torch.einsum("rd,rnd->rn", query, tokens.flatten(1, 2))
        return (logits + coverage.flatten(1).clamp_min(MIN_COVERAGE).log()).softmax(1)

    def forward(self, tokens: Tensor, coverage: Tensor, embeddings: Tensor) -> Tensor:
        """Return (R, width) unit vectors.

        Args:
            tokens: (R, H, W, width) token embeddings of each region's image, or (1, H, W, width).
            coverage: (R, H, W) the fraction of each token inside the region.
            embeddings: (R, width) SigLIP's embedding of the region.
        """
        attended = average_tokens(tokens, self.compute_attention(tokens, coverage, embeddings))
        features = torch.lerp(
            _normalize(embeddings - self.mean),
            _normalize(attended - self.token_mean),
            self.token_weight,
        )
        return _normalize(features @ self.whitening * self.channel_gains.exp())


def _normalize(rows: Tensor) -> Tensor:
    return F.normalize(rows, dim=1, eps=MIN_NORM)


def average_tokens(tokens: Tensor, weights: Tensor) -> Tensor:
    """Return the (R, D) unit means of (R or 1, H, W, D) `tokens`, with H * W `weights` a region."""
    return F.normalize(torch.einsum("rn,rnd->rd", weights.flatten(1), tokens.flatten(1, 2)), dim=1)


class DoodleNetwork(nn.Module):
    """Two encoders without shared weights, into one space."""

    def __init__(self, *, width: int) -> None:
        super().__init__()
        self.sketch_encoder = AttentionEncoder(width=width)
        self.photo_encoder = AttentionEncoder(width=width)

    def embed_sketch(self, encoder: SiglipEncoder, pixels: Pixels) -> Tensor:
        """Return the (1, width) embedding of one sketch."""
        tokens = encoder.extract_tokens(pixels)
        coverage = torch.ones(1, *tokens.shape[:2])
        inputs = (
            encoder.embed_tokens(tokens)[None],
            coverage,
            encoder.pool_regions(tokens, coverage),
        )
        return self.sketch_encoder.forward(*inputs)


def save_doodle_network(network: DoodleNetwork, path: Path, *, force: bool = False) -> None:
    write_tensor_file(path, "sketch", {}, network.state_dict(), force=force)


def load_doodle_network(path: Path, *, width: int) -> DoodleNetwork:
    """Load encoders for the frozen features of `width` channels."""
    _, state = read_tensor_file(path)
    network = DoodleNetwork(width=width)
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise ModelError(
            f"{path} has no sketch encoders for this SigLIP model. "
            "Pass a file that tools/train_doodle.py wrote."
        ) from error
    return network.requires_grad_(False)
