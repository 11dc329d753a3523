"""Image preprocessing for Kimi-K2.5's vision encoder. No file or URL is ever opened."""

import base64
import dataclasses
import functools
import hashlib
import io
import math
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json
from moe_jax.models.config import VisionConfig
from moe_jax.models.families.family import Fields

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGES = 64  # In one prompt.
MAX_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_BICUBIC = 3  # Pillow's number for that filter, by which preprocessors' settings name it too.
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)

type Colour = tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Image:
    """A preprocessed image, which takes `tokens` positions in its prompt.

    Attributes:
        data: RGB bytes, resized and padded to whole tokens. They are zlib-compressed, or a small file of one colour
            could take megabytes while its request waits.
        mean: With `std`, each channel's normalisation, applied after scaling to the range 0 to 1.
    """

    data: bytes = dataclasses.field(repr=False)
    height: int
    width: int
    tokens: int
    mean: Colour
    std: Colour

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(b"%d:" % self.width + self.data).digest()

    def patches(self, side: int) -> tuple[np.ndarray, int, int]:
        """Return the patches, as transformers' `pixel_values`, `[patches, 3, side, side]`, and the grid's size."""
        rows, columns = self.height // side, self.width // side
        pixels = np.frombuffer(zlib.decompress(self.data), np.uint8).reshape(-1, 3)
        values = (pixels / np.float32(255) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        patches = values.reshape(rows, side, columns, side, 3).transpose(0, 2, 4, 1, 3)
        return patches.reshape(-1, 3, side, side), rows, columns

    def as_json(self) -> list[object]:
        return [base64.b64encode(self.data).decode(), self.height, self.width, self.tokens, self.mean, self.std]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Image":
        data, height, width, tokens, mean, std = fields
        return cls(base64.b64decode(data), height, width, tokens, tuple(mean), tuple(std))


class ImageReader:
    """Decodes images, and shrinks them to the preprocessor's limits. It keeps the aspect ratio, and never enlarges."""

    def __init__(self, config: VisionConfig, folder: Path | None) -> None:
        self._config, settings = config, _settings(folder)
        for step in ("do_resize", "do_rescale", "do_normalize"):
            settings.require(step, True)
        settings.require("resample", _BICUBIC)
        settings.require("rescale_factor", 1 / 255)
        self._max_patches = settings.count("max_patches", "in_patch_limit", default=16_384)
        side = settings.count("patch_limit_on_one_side", default=512)
        self._max_side = settings.section("size").count("max_height", default=side) * config.patch_size
        self._mean, self._std = (_colour(settings, name) for name in ("image_mean", "image_std"))
        if not min(self._std) > 0:
            raise MoEJaxError(f"The preprocessor's image_std must be above 0, not {list(self._std)}.")

    def read(self, name: str, source: object) -> Image:
        """`source` is a data URL, a Pillow image, or an array of bytes."""
        upright = _decode(name, source)
        pixels = np.asarray(upright.resize(self._shrunk(*upright.size), _BICUBIC))
        down, across = (self._config.patch_size * count for count in self._config.merge)  # A token's pixels.
        pixels = np.pad(pixels, [(0, -pixels.shape[0] % down), (0, -pixels.shape[1] % across), (0, 0)])
        (height, width, _), data = pixels.shape, zlib.compress(pixels.tobytes(), 1)
        return Image(data, height, width, height // down * (width // across), self._mean, self._std)

    def _shrunk(self, width: int, height: int) -> tuple[int, int]:
        patches = math.prod(max(1, size // self._config.patch_size) for size in (width, height))
        scale = min(1, math.sqrt(self._max_patches / patches), self._max_side / max(width, height))
        return max(1, int(width * scale)), max(1, int(height * scale))


def _settings(folder: Path | None) -> Fields:
    """Read the image preprocessor's settings, in transformers' layout or in the publisher's."""
    processor, alone = (
        Fields(read_json(folder / name) if folder and (folder / name).exists() else {})
        for name in ("processor_config.json", "preprocessor_config.json")
    )
    return processor.section("image_processor") or alone.section("media_proc_cfg") or alone


def _colour(settings: Fields, name: str) -> Colour:
    given = 0.5 if settings.get(name) is None else settings[name]
    channels = given if isinstance(given, list) else [given] * 3
    if len(channels) != 3:
        raise MoEJaxError(f"The preprocessor's {name} must be one number or three, not {given!r}.")
    return tuple(Fields({name: channel}).number(name) for channel in channels)


def _decode(name: str, source: object) -> "PIL.Image.Image":
    """Return an image as it is seen: upright, and in RGB."""
    import PIL.Image
    import PIL.ImageOps

    try:
        if isinstance(source, np.ndarray) and source.dtype == np.uint8:
            source = PIL.Image.fromarray(source)
        elif isinstance(source, str) and (header := _DATA_URL.match(source)):
            # No pixels are decoded yet, so the size is checked first.
            source = PIL.Image.open(io.BytesIO(base64.b64decode(source[header.end() :])), formats=_FORMATS)
        if not isinstance(source, PIL.Image.Image):
            raise MoEJaxError(
                f"{name} must be a data URL such as 'data:image/png;base64,...' or, in Python, a Pillow image or an "
                "array of uint8. No address is fetched, and no file is opened."
            )
        if not 0 < math.prod(source.size) <= MAX_PIXELS:
            raise _too_large(name, "{} x {}".format(*source.size))
        return _on_white(PIL.ImageOps.exif_transpose(source))
    except MoEJaxError:
        raise
    except PIL.Image.DecompressionBombError:
        raise _too_large(name, "too many") from None
    except PIL.UnidentifiedImageError:
        raise MoEJaxError(f"{name} is not in one of the formats {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders fail in many ways.
        raise MoEJaxError(f"{name} cannot be decoded: {error}.") from None


def _on_white(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Convert to RGB on white. Pillow's own conversion drops transparency, and clips 16-bit greys to white."""
    import PIL.Image

    if image.mode.startswith("I;16"):
        levels = np.asarray(image)
        greys = np.where(levels == image.info.get("transparency"), 255, levels >> 8)
        image = PIL.Image.fromarray(greys.astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _too_large(name: str, size: str) -> MoEJaxError:
    return MoEJaxError(f"{name} has {size} pixels, but must have from 1 to {MAX_PIXELS:,}.")
