"""The results of a search, as a COCO file and as a contact sheet."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from detfs.data.formats.coco import open_detections_writer
from detfs.data.images import load_image
from detfs.data.pixels import Pixels
from detfs.io.text_rendering import render_text_line
from detfs.structures import Detections

MAX_SHEET_RESULTS, SHEET_COLUMNS = 120, 6
CELL_SIDE, CAPTION_HEIGHT, FONT_SIZE = 200, 24, 13  # in pixels
CONTEXT_FRACTION = 0.15  # of a box's longer side, shown around it


class SearchResult(NamedTuple):
    path: Path
    box: NDArray[np.float32]  # (4,)
    score: float  # in [0, 1]; comparable only within one search
    image_size: tuple[int, int]


def write_search_results(
    results: Sequence[SearchResult], label: str, path: Path, *, force: bool = False
) -> None:
    """Write detections of the class `label`, each with its `rank`, starting with the best image."""
    ranks_by_path: dict[Path, list[int]] = {}
    for rank, result in enumerate(results, 1):
        ranks_by_path.setdefault(result.path, []).append(rank)
    with open_detections_writer([label], path, force=force) as add_image:
        for image_path, ranks in ranks_by_path.items():
            rows = [results[rank - 1] for rank in ranks]
            boxes = np.stack([row.box for row in rows])
            scores = np.array([row.score for row in rows], np.float32)
            detections = Detections(boxes, scores, [label] * len(rows))
            add_image(image_path, rows[0].image_size, detections, None, ranks=ranks)


def draw_contact_sheet(results: Sequence[SearchResult]) -> Pixels:
    """Return a grid of the first `MAX_SHEET_RESULTS` crops, each with its rank and file name."""
    results = results[:MAX_SHEET_RESULTS]
    row_count = max(1, math.ceil(len(results) / SHEET_COLUMNS))
    cells = np.full((row_count * SHEET_COLUMNS, CELL_SIDE + CAPTION_HEIGHT, CELL_SIDE, 3), 255)
    for index, result in enumerate(results):
        cells[index, :CELL_SIDE] = _draw_thumbnail(result)
        name = result.path.name.encode(errors="replace").decode()
        caption = render_text_line(f"{index + 1}. {name}", FONT_SIZE)
        alpha = caption[:CAPTION_HEIGHT, : CELL_SIDE - 8]
        cells[index, CELL_SIDE : CELL_SIDE + len(alpha), : alpha.shape[1]] = 255 - alpha[..., None]
    rows = [np.hstack(list(row)) for row in np.split(cells.astype(np.uint8), row_count)]
    return np.vstack(rows)


def _draw_thumbnail(result: SearchResult) -> Pixels:
    corners = result.box.reshape(2, 2)
    margin = CONTEXT_FRACTION * np.ptp(corners, axis=0).max()
    start, stop = (
        (corners + np.array([[-margin], [margin + 1]])).clip(0, result.image_size).astype(int)
    )
    crop = Image.fromarray(load_image(result.path)[start[1] : stop[1], start[0] : stop[0]])
    crop = ImageOps.contain(crop, (CELL_SIDE - 4,) * 2)
    first, second = ((corners - start) * crop.size / (stop - start)).round().astype(int).tolist()
    outlined = cv2.rectangle(np.array(crop), first, second, (0, 255, 0), 2)
    thumbnail = np.full((CELL_SIDE, CELL_SIDE, 3), 255, np.uint8)
    thumbnail[CELL_SIDE - crop.height :, : crop.width] = outlined
    return thumbnail
