"""The task correlation matrix, from a file or from the embeddings of the class names."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from detfs.data.class_names import find_class_indices
from detfs.data.formats.common.parsing import read_text
from detfs.errors import DatasetError
from detfs.prompts.siglip import SiglipEncoder


def compute_name_correlations(
    encoder: SiglipEncoder, known_names: Sequence[str], novel_names: Sequence[str]
) -> Tensor:
    """Return the (K, K + N) cosines of the known names to all, centered on the known ones."""
    embeddings = encoder.embed_names([*known_names, *novel_names])
    embeddings = F.normalize(embeddings - embeddings[: len(known_names)].mean(0), dim=1)
    return embeddings[: len(known_names)] @ embeddings.T


def read_correlations(path: Path, known_names: Sequence[str], novel_names: Sequence[str]) -> Tensor:
    """Return the (K, K + N) correlations from a CSV table whose first row and column are names.

    It needs a row for each known class, and a column for each class.
    """
    try:
        header, *rows = filter(None, csv.reader(io.StringIO(read_text(path), newline="")))
    except csv.Error, ValueError:
        raise DatasetError(f"{path} is not a CSV table of correlations.") from None
    names = [*known_names, *novel_names]
    columns = find_class_indices(names, header[1:], f"The first row of {path}")
    indices = find_class_indices(known_names, [row[0] for row in rows], f"Column 1 of {path}")

    def parse_cell(row: list[str], column: int) -> float:
        with suppress(IndexError, ValueError):
            if -1 <= (value := float(row[column])) <= 1:
                return value
        raise DatasetError(
            f"{path}: row {row[0]!r}, column {header[column]!r} must be a number from -1 to 1."
        )

    return torch.tensor([[parse_cell(rows[i], column + 1) for column in columns] for i in indices])
