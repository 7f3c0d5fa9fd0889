"""The size of a request's images, from their headers. A few kilobytes of PNG can take gigabytes to decode."""

import base64
import contextlib
import io
from collections.abc import Iterable

from PIL import Image

from vllm_worker.failures import invalid_request

# Opening these decodes nothing. Any other format meets VLLM_MAX_IMAGE_PIXELS, which is set to the same limit.
_FORMATS = (
    *("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000"),
    *("BLP", "DDS", "DCX", "PCX", "PSD", "QOI", "SGI", "SUN", "FITS"),
)
Image.MAX_IMAGE_PIXELS = None  # its own limit would hide the size


def check_pixels(images_in_base64: Iterable[str], most_pixels: int) -> None:
    pixels = 0
    for image in images_in_base64:
        pixels += _pixels_of(image)
        if pixels > most_pixels:
            message = f"The request's images have {pixels:,} pixels or more; the limit is {most_pixels:,}."
            raise invalid_request(message, "Scale them down, or raise MAX_REQUEST_PIXELS on the endpoint.")


def _pixels_of(image_in_base64: str) -> int:
    with contextlib.suppress(OSError, ValueError, NotImplementedError):  # vLLM refuses it, with its own message
        width, height = Image.open(io.BytesIO(base64.b64decode(image_in_base64)), formats=_FORMATS).size
        return width * height
    return 0
