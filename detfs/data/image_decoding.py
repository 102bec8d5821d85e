"""Opening image files with Pillow, and decoding their pages to EXIF-oriented RGB pixels."""

import io
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from detfs.data.image_geometry import ExifTransform
from detfs.data.jpeg import validate_jpeg
from detfs.data.pixels import Pixels, to_rgb
from detfs.errors import ImageError

MAX_PIXELS = 170_000_000

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
JPEG_FORMATS = ("JPEG", "MPO")  # An MPO's further images are previews and depth maps.
_TIFF_AUXILIARY_FLAGS = 0b101  # NewSubfileType: a reduced-resolution copy, or a mask
_TIFF_ALPHA_SAMPLES = (1, 2)  # ExtraSamples: premultiplied, or straight
_TIFF_NODATA_TAG = 42113  # GDAL_NODATA
_ARRAY_MODES = ("RGB", "RGBA", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")
_warning_filters_lock = threading.Lock()  # catch_warnings is not thread-safe


def require_single_page(image: ImageFile) -> None:
    if has_multiple_pages(image):
        raise ImageError(
            "has multiple pages or frames, but a single image is expected. Pass its path to "
            "`detfs predict` or `Detector.stream`, or pass each page as an array."
        )


def has_multiple_pages(image: ImageFile) -> bool:
    """Whether there is a second page, even a corrupt one. `image` stays on its first page."""
    if not isinstance(image, TiffImageFile):
        return image.format not in JPEG_FORMATS and getattr(image, "is_animated", False)
    try:
        return len(list(islice(seek_pages(image), 2))) > 1
    except Exception:  # `iter_pages` reports it
        return True
    finally:
        with _suppress_warnings():
            image.seek(0)


def seek_pages(image: ImageFile) -> Iterator[None]:
    """Position `image` on each page in turn, skipping a TIFF's thumbnails and masks."""
    yield
    for page_index in count(1):
        try:
            with _suppress_warnings():
                image.seek(page_index)
        except EOFError:
            if isinstance(image, TiffImageFile):
                is_truncated = bool(image.tag_v2.next)
            else:
                is_truncated = page_index < getattr(image, "n_frames", 1)
            if is_truncated:
                raise ValueError("its remaining pages are missing") from None
            return
        except SyntaxError:  # Pillow has no pixel mode for a mask.
            if not _is_auxiliary_page(image):
                raise
        if not _is_auxiliary_page(image):
            yield


def _is_auxiliary_page(image: ImageFile) -> bool:
    return isinstance(image, TiffImageFile) and bool(
        image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_AUXILIARY_FLAGS
    )


def read_file(image: ImageFile) -> bytes:
    """Return the content of the open file of `image`, which can be a pipe or since replaced."""
    assert image.fp is not None
    image.fp.seek(0)
    return image.fp.read()


def decode_page(image: ImageFile, read_data: Callable[[], bytes] | None = None) -> Pixels:
    """Decode the current page of `image`. `read_data` replaces `read_file`, to cache it."""
    read_data = read_data or partial(read_file, image)
    _check_pixel_count(image)
    exif_transform = read_exif_transform(image)
    if _has_16_bit_color(image):
        return _decode_16_bit_color(image, read_data(), exif_transform)
    if image.format not in JPEG_FORMATS:
        return decode_pixels(image, exif_transform)
    component_count = len(image.getbands()) if image.info.get("progressive") else None
    with open_image(
        validate_jpeg(read_data(), progressive_component_count=component_count)
    ) as jpeg:
        return decode_pixels(jpeg, exif_transform)


@contextmanager
def translate_errors(name: Path | str) -> Iterator[None]:
    """Convert any exception of a decoder to an `ImageError` that starts with `name`."""
    try:
        yield
    except ImageError as error:
        raise ImageError(f"{name}: {error}") from None
    except FileNotFoundError:
        raise ImageError(f"{name}: no such image.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise ImageError(f"{name}: cannot be opened ({error.strerror}).") from None
    except Image.DecompressionBombError:
        raise ImageError(
            f"{name}: larger than the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Downscale it or split it into tiles."
        ) from None
    except UnidentifiedImageError:
        raise ImageError(
            f"{name}: corrupt, or not a supported image format. "
            "Save it again as JPEG, PNG, TIFF, BMP or WebP."
        ) from None
    except Exception as error:  # Decoders raise many exception types for corrupt data.
        raise ImageError(f"{name}: the image is corrupt ({error}). Copy it again.") from None


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Pillow warns of malformed metadata and of more than 89 megapixels, both common in photos."""
    with _warning_filters_lock, warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def open_image(source: Path | bytes) -> Iterator[ImageFile]:
    # Given a path, Pillow memory-maps grayscale TIFFs, and then decodes rotated ones incorrectly.
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        with _suppress_warnings():
            image = Image.open(file, formats=FORMATS)
        _check_pixel_count(image)
        yield image


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def read_exif_transform(image: Image.Image) -> ExifTransform:
    try:
        # `PngImageFile.getexif` would decode the whole image to find trailing metadata.
        with _suppress_warnings():
            return ExifTransform.from_exif(
                Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            )
    except SyntaxError, ValueError, struct.error:
        return ExifTransform()  # Image viewers also ignore corrupt metadata.


def decode_pixels(image: Image.Image, exif_transform: ExifTransform) -> Pixels:
    if image.format == "TIFF":
        with _suppress_warnings():
            image.load()
        exif_transform = ExifTransform()  # Pillow applies it while decoding.
    if image.mode not in _ARRAY_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return _convert_samples(exif_transform.apply(np.array(image)), image)


def _convert_samples(array: NDArray[Any], image: Image.Image) -> Pixels:
    """Apply `to_rgb` to the decoded samples of `image`, as its TIFF tags describe them."""
    if not isinstance(image, TiffImageFile):
        return to_rgb(array)
    extra_samples = image.tag_v2.get(ExifTags.Base.ExtraSamples) or (0,)
    if array.shape[2:] in ((2,), (4,)) and extra_samples[0] not in _TIFF_ALPHA_SAMPLES:
        array = array[..., :-1]  # another band, such as near infrared
    return to_rgb(array, nodata=float(image.tag_v2.get(_TIFF_NODATA_TAG) or np.nan))


def _has_16_bit_color(image: ImageFile) -> bool:
    """Whether the file has 16 bits in each of several channels, of which Pillow keeps eight."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)


def _decode_16_bit_color(image: ImageFile, data: bytes, exif_transform: ExifTransform) -> Pixels:
    import cv2  # slow to import, and only these rare files need it

    if isinstance(image, TiffImageFile):
        if image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:  # misread by OpenCV
            raise ImageError("16-bit color in separate planes is not supported. Save it as PNG.")
        exif_transform = ExifTransform()  # OpenCV applies it while decoding a TIFF.
    buffer, page_range = np.frombuffer(data, np.uint8), (image.tell(), image.tell() + 1)
    is_decoded, arrays = cv2.imdecodemulti(buffer, cv2.IMREAD_UNCHANGED, range=page_range)
    if not is_decoded:
        raise ValueError("its 16-bit data is incomplete")
    array = arrays[0]
    if array.ndim == 3:
        array[..., :3] = array[..., 2::-1]  # BGR
    return _convert_samples(exif_transform.apply(array), image)
