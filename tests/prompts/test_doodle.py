import math
import shutil
from pathlib import Path

import pytest
import torch

from detfs import Detector
from detfs.errors import ModelError
from detfs.io.dataset_writer import write_dataset
from detfs.prompts.doodle import losses
from detfs.prompts.doodle.network import ATTENTION_SCALE, AttentionEncoder, load_doodle_network
from detfs.prompts.doodle.training import compute_retrieval_map, compute_whitening
from detfs.prompts.queries import expand_query
from detfs.prompts.siglip import load_siglip


def create_triplet(*rows):
    return [torch.tensor([row], dtype=torch.float32, requires_grad=True) for row in rows]


def test_triplet_loss_equals_hand_computed_value():
    loss = losses.compute_triplet_loss(*create_triplet([0, 0], [3, 4], [0, 2]))
    satisfied = losses.compute_triplet_loss(*create_triplet([0, 0], [0, 1], [0, 3]))

    assert (loss.item(), satisfied.item()) == pytest.approx((5 - 2 + 1, 0), abs=1e-4)


def test_domain_loss_reverses_gradient_of_encoders_only():
    triplet, weight = create_triplet([0], [math.log(3)], [0]), torch.ones(1, requires_grad=True)

    loss = losses.compute_domain_loss(lambda x: weight * x, *triplet, strength=0.5)
    loss.backward()

    assert loss.item() == pytest.approx(-(2 * math.log(0.5) + math.log(0.75)) / 3)
    errors = [0.5 - 0, 0.75 - 1, 0.5 - 1]  # probability minus label
    assert [x.grad.item() for x in triplet] == pytest.approx([-0.5 * e / 3 for e in errors])
    assert weight.grad.item() == pytest.approx(errors[1] * math.log(3) / 3)


def test_semantic_loss_reverses_gradient_of_negative():
    triplet = create_triplet([1, 0], [0, 1], [0, 1])

    loss = losses.compute_semantic_loss(lambda x: x, *triplet, word_vectors=torch.eye(2)[:1])
    loss.backward()

    assert loss.item() == pytest.approx((0 + 0.5 + 0.5) / 3)
    assert triplet[1].grad[0].tolist() == pytest.approx([-1 / 6, 0])
    assert triplet[2].grad[0].tolist() == pytest.approx([1 / 12, 0])


def test_reversal_strength_rises_from_epoch_5_to_25():
    assert [losses.compute_reversal_strength(e) for e in (0, 5, 10, 25, 30)] == [0, 0, 0.25, 1, 1]


def test_attention_encoder_equals_hand_computed_value():
    encoder = AttentionEncoder(width=2).requires_grad_(False)
    encoder.query_weights[0] = math.log(1.5) / ATTENTION_SCALE
    tokens, coverage = torch.tensor([[[[1.0, 0], [0, 1], [9, 9]]]]), torch.tensor([[[0.5, 1, 0]]])
    inputs = tokens, coverage, torch.tensor([[1.0, 0]])

    assert encoder.compute_attention(*inputs)[0].tolist() == pytest.approx([3 / 7, 4 / 7, 0])
    # The mean of the region's embedding and the attended (0.6, 0.8) is (0.8, 0.4).
    assert encoder(*inputs)[0].tolist() == pytest.approx([2 / 5**0.5, 1 / 5**0.5])


def test_compute_whitening_attenuates_only_within_class_variance():
    embeddings = torch.tensor([[1.0, 5], [-1, 5], [1, -5], [-1, -5]])

    whitening = compute_whitening(embeddings, ["a", "a", "b", "b"])

    torch.testing.assert_close(whitening, torch.diag(torch.tensor([101**-0.5, 1])))


def test_embed_tokens_equals_pooling_of_single_tokens():
    encoder, tokens = load_siglip(torch.device("cpu")), torch.randn(2, 2, 16)

    expected = encoder.pool_regions(tokens, torch.eye(4).view(4, 2, 2))

    torch.testing.assert_close(encoder.embed_tokens(tokens).flatten(0, 1), expected)


def test_expand_query_adds_half_of_mean_direction_of_matches():
    matches = torch.tensor([[0.0, 3, 0], [0, 0, 1]])

    actual = expand_query(torch.tensor([4.0, 0, 0]), matches)

    assert actual.tolist() == pytest.approx([1, 8**-0.5, 8**-0.5])


def test_retrieval_map_equals_hand_computed_value():
    gallery = torch.tensor([[1.0, 0], [1, 1], [0, 1]])

    value = compute_retrieval_map(gallery[:1], ["a"], gallery, ["a", "b", "a"])

    assert value == pytest.approx(100 * (1 + 2 / 3) / 2)


def test_tool_trains_encoders_that_search_uses(
    run_tool, make_dataset, stroke_file, tiny_model, image_directory
):
    write_dataset(make_dataset(2), Path("data"), copy_images=True)
    Path("sketches").mkdir()
    for name in ("dent", "rust", "scratch"):
        shutil.copy(stroke_file, f"sketches/{name}.ndjson")
    options = ["data=data", "sketches=sketches", "novel=[scratch]", "doodle.epochs=1"]

    assert "2 classes" in run_tool("train_doodle", *options, "out=doodle.safetensors")

    network = load_doodle_network(Path("doodle.safetensors"), width=16)
    assert network.photo_encoder.query_weights.any()
    detector, query = Detector.load(tiny_model), {"sketch": stroke_file, "count": 3}
    trained = detector.search(image_directory, sketch_model="doodle.safetensors", **query)
    frozen = detector.search(image_directory, **query)
    assert [result.score for result in trained] != [result.score for result in frozen]
    with pytest.raises(ModelError, match="no sketch encoders"):
        detector.search(image_directory, sketch_model=tiny_model, **query)
