"""Seeded pictures, and their files."""

import io
from typing import Any

import numpy as np
from PIL import Image


def picture(width: int, height: int, mode: str = "RGB", seed: int = 0) -> Image.Image:
    """Gradients under noise, which wrap around into hard edges."""
    y, x, channel = np.ogrid[:height, :width, :4]
    noise = np.random.default_rng(seed).integers(0, 48, (height, width, 4), dtype=np.uint8)
    values = (x * (2 + channel)).astype(np.uint8) + (y * (5 - channel)).astype(np.uint8) + noise
    if mode == "CMYK":
        return Image.frombytes(mode, (width, height), values.tobytes())
    rgba = Image.fromarray(values)
    return (rgba if "A" in mode else rgba.convert("RGB")).convert(mode)


def saved(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
