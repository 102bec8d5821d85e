import json
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from detfs import Detector
from detfs.cli.main import main
from detfs.errors import ConfigError, DatasetError
from detfs.prompts.queries import score_example
from detfs.prompts.region_index import build_region_index
from detfs.prompts.siglip import SiglipEncoder, load_siglip
from detfs.prompts.sketch_files import normalize_sketch_image, read_sketches


@pytest.mark.parametrize(
    "query", [["--text", "=dent"], ["--sketch", "triangle.ndjson"], ["--example", "images/0.png"]]
)
def test_search_command_writes_ranked_boxes_and_contact_sheet(
    tiny_model, image_directory, stroke_file, query
):
    options = ["--model", str(tiny_model), "--count", "7", "--out", "found.json"]

    assert main(["search", "images", *query, *options]) == 0

    rows = sorted(
        json.loads(Path("found.json").read_text())["annotations"], key=lambda r: r["rank"]
    )
    assert [row["rank"] for row in rows] == list(range(1, 8))
    assert all(first["score"] > second["score"] for first, second in pairwise(rows))
    with Image.open("found.jpg") as sheet:
        assert sheet.size == (1200, 448)


def test_search_encodes_only_new_and_changed_files(
    tiny_model, image_directory, monkeypatch, caplog
):
    detector, sizes, extract_tokens = Detector.load(tiny_model), [], SiglipEncoder.extract_tokens
    first = detector.search(image_directory, text="dent")
    monkeypatch.setattr(
        SiglipEncoder,
        "extract_tokens",
        lambda self, pixels: sizes.append(pixels.shape) or extract_tokens(self, pixels),
    )

    second = detector.search(image_directory, text="dent")
    Image.new("RGB", (90, 70)).save(image_directory / "1.png")
    (image_directory / "3.png").write_text("not an image")
    detector.search(image_directory, text="rust")

    assert [(r.path, r.score) for r in first] == [(r.path, r.score) for r in second]
    assert sizes == [(70, 90, 3)]
    assert "3.png" in caplog.text
    with pytest.raises(ConfigError, match="exactly one"):
        detector.search(image_directory, text="dent", example=image_directory / "0.png")


def test_score_example_is_standardized_cosine_of_centered_embeddings(tiny_model, image_directory):
    encoder, pixels = load_siglip(torch.device("cpu")), np.full((20, 20, 3), 99, np.uint8)
    index = build_region_index(
        Detector.load(tiny_model).model, encoder, [image_directory / "0.png"]
    )
    query = encoder.pool_regions(encoder.extract_tokens(pixels), torch.ones(1, 8, 8))
    mean = index.embeddings.float().mean(0)

    cosines = torch.cosine_similarity(index.embeddings.float() - mean, query - mean)

    assert np.corrcoef(score_example(index, encoder, pixels), cosines)[0, 1] > 0.99


@pytest.mark.parametrize("is_inverted", [False, True])
def test_photo_of_paper_is_normalized_to_its_strokes(stroke_file, is_inverted):
    shading = np.linspace(110, 230, 900) + np.random.default_rng(0).normal(0, 2, (700, 900))
    ink = np.ones((700, 900))
    for line in json.loads(stroke_file.read_text())["drawing"]:
        cv2.polylines(ink, [np.int32(line).T * 4 + (400, 100)], False, 0.5, 2)
    ink[650:652, 30:32] = 0.3  # a speck of dust
    gray = (255 - shading * ink if is_inverted else shading * ink).astype(np.uint8)

    actual = normalize_sketch_image(np.dstack([gray] * 3), "photo")[..., 0] < 128

    expected = read_sketches(stroke_file)[0][..., 0] < 128
    assert (actual & expected).sum() / (actual | expected).sum() > 0.6


@pytest.mark.parametrize(
    "content", ["", "{}", '{"drawing": []}', "[[[1, 2], [3]]]", "[[[1], [1]]]", "[" * 5000]
)
def test_read_sketches_rejects_invalid_strokes(content):
    (path := Path("a.ndjson")).write_text(content)

    with pytest.raises(DatasetError, match=r"a\.ndjson has invalid"):
        read_sketches(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_sketches_accepts_array_of_records(stroke_file, encoding):
    (path := Path("a.json")).write_text(
        json.dumps([json.loads(stroke_file.read_text())] * 2, indent=1), encoding
    )

    np.testing.assert_array_equal(read_sketches(path), read_sketches(stroke_file) * 2)


@pytest.mark.parametrize("gray", [0, 200])
def test_normalize_sketch_image_rejects_blank_page(gray):
    with pytest.raises(DatasetError, match="shows no lines"):
        normalize_sketch_image(np.full((50, 50, 3), gray, np.uint8), "a.png")


def test_search_accepts_image_without_proposals(tiny_model, stroke_file):
    Image.new("RGB", (2, 2)).save("dot.png")
    detector = Detector.load(tiny_model)

    assert detector.search("dot.png", text="dent") == []
    assert detector.search("dot.png", sketch=stroke_file) == []
    with pytest.raises(DatasetError, match="no example"):
        detector.learn(["dot.png"], names=["dent"])
