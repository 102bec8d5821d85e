"""Finding, loading and saving images. Loading always applies the EXIF orientation."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile

from detfs.data.image_decoding import (
    FORMATS,
    JPEG_FORMATS,
    decode_page,
    decode_pixels,
    has_multiple_pages,
    open_image,
    read_exif_transform,
    read_file,
    require_single_page,
    seek_pages,
    translate_errors,
)
from detfs.data.image_geometry import ExifTransform, ImageGeometry
from detfs.data.paths import has_image_suffix
from detfs.data.pixels import DecodedFrame, Pixels, to_rgb
from detfs.data.validation_issues import format_count, format_list
from detfs.errors import ConfigError, DatasetError, ImageError
from detfs.files import write_output
from detfs.filesystem import ErrorHandler, PathAccessError, get_path_type, walk_files
from detfs.stamps import OutputKind, read_stamp
from detfs.structures import LabeledImage

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

type ImageInput = str | os.PathLike[str] | NDArray[Any] | Image.Image | Tensor | bytes | BinaryIO
type ChannelOrder = Literal["rgb", "bgr"]


def load_image(image: ImageInput, channel_order: ChannelOrder = "rgb") -> Pixels:
    """Return the image as EXIF-oriented (H, W, 3) RGB pixels, or raise an `ImageError`.

    A multi-page file raises too, since its first page does not represent it: see `iter_pages`.
    `channel_order` applies only to arrays and tensors.
    """
    check_channel_order(channel_order)
    if is_array(image):
        pixels = to_rgb(image if isinstance(image, np.ndarray) else _convert_tensor(image))
        return pixels if channel_order == "rgb" else np.ascontiguousarray(pixels[..., ::-1])
    if isinstance(image, bytes | bytearray | memoryview):
        return decode_image(bytes(image), "The encoded image")
    if hasattr(image, "read"):
        return _load_file_object(image)
    if isinstance(image, ImageFile) and _is_unread_file(image):
        name = os.fsdecode(image.filename) or "The PIL image"
        if image.fp is None:  # closed
            return _load_single_image(Path(name), name)
        with translate_errors(name):
            data = read_file(image)
        return _load_single_image(data, name)
    if isinstance(image, Image.Image):
        with translate_errors("The PIL image"):
            if isinstance(image, ImageFile) and _is_unread(image):
                require_single_page(image)
            return decode_pixels(image, read_exif_transform(image))
    if isinstance(image, str | os.PathLike):
        return _load_single_image(Path(image), Path(image))
    raise ImageError(
        f"A {type(image).__name__} is not an image. Pass a path, a NumPy array, a tensor, "
        "a PIL image, encoded bytes or a binary file."
    )


def check_channel_order(channel_order: str) -> None:
    if channel_order not in ("rgb", "bgr"):
        raise ConfigError(f"`channel_order` must be 'rgb' or 'bgr', not {channel_order!r}.")


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy array or a tensor. This does not import torch."""
    return isinstance(value, np.ndarray | getattr(sys.modules.get("torch"), "Tensor", np.ndarray))


def is_image_batch(value: Any) -> bool:
    """Whether `value` is a collection of images, rather than one image."""
    if is_array(value):
        return bool(value.ndim == 4)
    is_single = isinstance(value, str | bytes | bytearray | memoryview) or hasattr(value, "read")
    return isinstance(value, Iterable) and not is_single


def _convert_tensor(tensor: Any) -> NDArray[Any]:
    """Convert a (C, H, W), (H, W, C) or (H, W) tensor to an array with its channels last."""
    array: NDArray[Any] = (tensor.float() if tensor.is_floating_point() else tensor).numpy(
        force=True
    )
    return array.transpose(1, 2, 0) if array.ndim == 3 and len(array) <= 4 else array


def _load_file_object(file: Any) -> Pixels:
    name = str(getattr(file, "name", "The file object"))
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise ImageError(f"{name}: the file must be open in binary mode ('rb').")
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)  # A buffer that was just written is positioned at its end.
    return decode_image(file.read(), name)


def load_labeled_image(image: LabeledImage) -> tuple[Pixels, LabeledImage]:
    """Return the EXIF-oriented pixels, and `image` with its boxes aligned and clipped to them."""
    if isinstance(image.source, np.ndarray):
        pixels, aligned_image = image.source, apply_exif_orientation(image)
    else:
        # Annotation tools display the first page of a multi-page file, so the boxes refer to it.
        with translate_errors(image.source), open_image(image.source) as image_file:
            exif_transform = read_exif_transform(image_file)
            pixels = decode_page(image_file)
        aligned_image = _align_labels(
            image, ImageGeometry((pixels.shape[1], pixels.shape[0]), exif_transform)
        )
    return image.domain_shift(pixels) if image.domain_shift else pixels, aligned_image


def apply_exif_orientation(image: LabeledImage) -> LabeledImage:
    """Align the boxes as `load_labeled_image` does, reading only the file header.

    `image` is returned unchanged if its file is missing.
    """
    geometry = get_image_geometry(image)
    return _align_labels(image, geometry) if geometry else image


def get_image_geometry(image: LabeledImage) -> ImageGeometry | None:
    """Return the size and EXIF transform of `image`, or `None` if its file is missing."""
    if isinstance(image.source, np.ndarray):
        return ImageGeometry((image.source.shape[1], image.source.shape[0]), ExifTransform())
    return read_image_geometry(image.source) if image.source.is_file() else None


def get_image_path(image: LabeledImage) -> Path | None:
    """Return the path of `image`, or `None` if it is in memory or its file is missing."""
    return image.source if isinstance(image.source, Path) and image.source.is_file() else None


def read_image_geometry(path: Path) -> ImageGeometry:
    """Read the size and orientation of an image without decoding it."""
    with translate_errors(path), open_image(path) as image:
        exif_transform = read_exif_transform(image)
        # Pillow reports the oriented size of a TIFF, and the stored size of other formats.
        is_transposed = exif_transform.transpose and image.format != "TIFF"
        return ImageGeometry(
            (image.height, image.width) if is_transposed else image.size, exif_transform
        )


def decode_image(data: bytes, name: str) -> Pixels:
    """Decode the content of an image file. `name` identifies it in error messages."""
    return _load_single_image(data, name)


def iter_pages(path: Path, *, every: int = 1) -> Iterator[DecodedFrame]:
    """Yield pages 0, `every`, 2 * `every`, ... of an image file, each as pixels or as an error.

    The frames of an animation are pages. The only page of a single image has no index.
    """
    next_index = None
    try:
        with translate_errors(path), open_image(path) as image:
            if not has_multiple_pages(image):
                yield DecodedFrame(None, decode_page(image))
                return
            read_data = cache(partial(read_file, image))  # once for all pages
            for index, _ in enumerate(seek_pages(image)):
                next_index = index + 1
                if index % every == 0:
                    try:
                        with translate_errors(path):
                            content: Pixels | ImageError = decode_page(image, read_data)
                    except ImageError as error:
                        content = error
                    yield DecodedFrame(index, content)
    except ImageError as error:
        yield DecodedFrame(next_index, error)


def save_image(
    pixels: Pixels, path: Path, kind: OutputKind = "image", *, force: bool = False
) -> None:
    """Write RGB pixels in the format that the extension of `path` names."""
    image_format = Image.registered_extensions().get(path.suffix.lower())
    if image_format not in FORMATS:
        raise ImageError(f"{path}: cannot write this image format. Use .jpg or .png.")
    options = {"quality": 92} if image_format == "JPEG" else {}
    with write_output(path, kind, force=force) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, image_format, **options)


def find_images(paths: Iterable[Path], *, on_error: ErrorHandler | None = None) -> list[Path]:
    """List the files in `paths` and the images below the directories in `paths`, each once.

    Drawings that detfs wrote are excluded. An unreadable directory raises `PathAccessError`,
    unless `on_error` is passed to receive it.
    """
    paths_by_target: dict[Path, Path] = {}
    for path in paths:
        for image_path in _list_images(path, on_error):
            paths_by_target.setdefault(image_path.parent.resolve() / image_path.name, image_path)
    drawing_paths = set(filter(_is_drawing, paths_by_target.values()))
    if drawing_paths:
        description = f"{format_count(len(drawing_paths), 'drawing')} that detfs wrote"
        if len(drawing_paths) == len(paths_by_target):
            raise DatasetError(
                f"The only input is {description}: {format_list(sorted(drawing_paths), 3)}. "
                "Pass the original images."
            )
        log.info("Skipped %s: %s", description, format_list(sorted(drawing_paths), 3))
    return sorted(set(paths_by_target.values()) - drawing_paths)


def _list_images(path: Path, on_error: ErrorHandler | None) -> list[Path]:
    if (path_type := get_path_type(path)) is None:
        raise DatasetError(f"{path}: no such file or directory.")
    if path_type != "directory":
        return [path]
    errors: list[PathAccessError] = []
    file_paths = walk_files(path, on_error=errors.append if on_error else None)
    image_paths = [Path(file_path) for file_path in file_paths if has_image_suffix(file_path)]
    if not image_paths:
        message = f"{path}: no images in this directory (JPEG, PNG, TIFF, BMP, WebP)."
        raise errors[0] if errors else DatasetError(message)
    if on_error:
        for error in errors:
            on_error(error)
    return image_paths


def _is_drawing(path: Path) -> bool:
    with suppress(OSError):  # The reader reports an unreadable file.
        stamp = read_stamp(path) if path.is_file() else None
        return stamp is not None and stamp.kind == "drawing"
    return False


def _align_labels(image: LabeledImage, geometry: ImageGeometry) -> LabeledImage:
    if mismatch := geometry.format_size_mismatch(image.size):
        _log_size_mismatch_once(mismatch)
    return geometry.align_labels(image)


@lru_cache(maxsize=256)
def _log_size_mismatch_once(mismatch: str) -> None:
    log.warning("In some images %s. `detfs inspect` lists them.", mismatch)


def _is_unread(image: ImageFile) -> bool:
    """Whether the caller has neither decoded `image` nor selected a page of it."""
    # The WebP plugin has no `tile` until it decodes.
    return (bool(image.tile) or image.format == "WEBP") and image.tell() == 0


def _is_unread_file(image: ImageFile) -> bool:
    """Whether `image` is not yet decoded, and its format is decoded from the file's bytes."""
    formats = ("PNG", "TIFF", *JPEG_FORMATS)
    # `draft` configures a JPEG's decoder to scale it.
    is_unscaled = not image.decoderconfig
    return _is_unread(image) and is_unscaled and image.format in formats


def _load_single_image(source: Path | bytes, name: Path | str) -> Pixels:
    with translate_errors(name), open_image(source) as image:
        require_single_page(image)
        return decode_page(image)
