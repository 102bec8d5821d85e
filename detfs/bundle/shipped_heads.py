"""The episodically trained class-map heads that are shipped with the package."""

from importlib.resources import files

from safetensors import safe_open
from safetensors.torch import load_file

from detfs.modeling.class_maps.heads import ClassMapHeads

CLASS_MAP_HEADS_PATH = str(files("detfs") / "weights" / "class_maps.safetensors")


def read_supported_backbones() -> dict[str, str]:
    """Return the comma-separated blocks that the heads support, by the backbone's SHA-256."""
    with safe_open(CLASS_MAP_HEADS_PATH, "pt") as file:
        return dict(file.metadata())


def has_class_map_heads(checksum: str, blocks: list[int]) -> bool:
    return read_supported_backbones().get(checksum) == ",".join(map(str, blocks))


def load_class_map_heads(heads: ClassMapHeads) -> None:
    heads.load_state_dict(load_file(CLASS_MAP_HEADS_PATH))
