"""Decoding and scaling images, against Pillow."""

import io
import random
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from pictures import picture, saved
from PIL import Image, ImageOps
from safetensors import safe_open

GOLDEN = Path(__file__).parents[1] / "data/tiny/golden"
DECODED, TINY, RELEASE = (0, 0), (7056, 64), (295936, 1024)  # min_pixels and max_image_tokens


@pytest.fixture
def ours(build, tmp_path):
    """Gives each file's canvas, with its tokens in `info`, or its error."""

    def run(rules, files):
        paths = [tmp_path / str(i) for i in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        command = [build / "tests/canvas_probe", *map(str, rules), *paths]
        done = subprocess.run(command, capture_output=True, check=True)
        assert done.stderr == b""
        output, results = io.BytesIO(done.stdout), []
        while line := output.readline():
            if line.startswith(b"error"):
                results.append(line.decode())
                continue
            width, height, tokens = map(int, line.split())
            results.append(Image.frombytes("RGB", (width, height), output.read(width * height * 3)))
            results[-1].info["tokens"] = tokens
        assert len(results) == len(files)
        return results

    return run


def as_shown(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":  # Pillow's own conversion clips, which leaves nearly all of it white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(image, mask=image)
    return shown


def assert_as_pillow(file, canvas):
    assert not isinstance(canvas, str), canvas
    shown = as_shown(file)
    expected = ImageOps.pad(shown, canvas.size, color=(127, 127, 127))
    assert np.array_equal(canvas, expected), shown.size


def png_of(width, height, depth, colour, rows, interlaced=False, after=()):
    """For what Pillow cannot write."""
    header = struct.pack(">2I5B", width, height, depth, colour, 0, 0, interlaced)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in [(b"IHDR", header), (b"IDAT", pixels), *after, (b"IEND", b"")]
    )


def deep_png(colour, channels):
    values = np.random.default_rng(colour).integers(0, 65536, (37, 53 * channels)).astype(">u2")
    return png_of(53, 37, 16, colour, [row.tobytes() for row in values])


def interlaced_png():
    values = np.asarray(picture(53, 37))
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    parts = [values[y::dy, x::dx] for x, y, dx, dy in [*passes, (0, 1, 1, 2)]]
    return png_of(53, 37, 8, 2, [row.tobytes() for part in parts for row in part], True)


def file_in(mode, format, **options):
    return saved(picture(53, 37, mode), format, **options)


ANIMATED = {"save_all": True, "append_images": [picture(53, 37, seed=1)]}
FILES = {
    **{f"png {mode}": file_in(mode, "PNG") for mode in ["1", "L", "LA", "P", "RGB", "RGBA"]},
    "png palette of 4 bits": saved(picture(53, 37).quantize(13)),
    "png palette with alpha": file_in("P", "PNG", transparency=bytes(range(256))),
    "png with a transparent grey": file_in("L", "PNG", transparency=100),
    "png 16-bit grey": deep_png(0, 1),
    "png 16-bit grey and alpha": deep_png(4, 2),
    "png 16-bit": deep_png(2, 3),
    "png 16-bit with alpha": deep_png(6, 4),
    "png interlaced": interlaced_png(),
    "png animated": file_in("RGB", "PNG", **ANIMATED),
    "png with a damaged profile": file_in("RGB", "PNG", icc_profile=b"none"),
    **{f"jpeg {mode}": file_in(mode, "JPEG") for mode in ["L", "RGB", "CMYK"]},
    **{f"jpeg {name}": file_in("RGB", "JPEG", subsampling=name) for name in ["4:4:4", "4:2:2"]},
    "jpeg progressive": file_in("RGB", "JPEG", progressive=True),
    "jpeg with a second picture": file_in("RGB", "MPO", **ANIMATED),
    "jpeg with a video after it": file_in("RGB", "JPEG") + b"\0\0\0\x18ftypmp42" * 9,
    **{f"webp {mode}": file_in(mode, "WEBP") for mode in ["RGB", "RGBA"]},
    "webp lossless": file_in("RGBA", "WEBP", lossless=True),
    "webp animated": file_in("RGB", "WEBP", **ANIMATED),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file(ours, name):
    for rules in DECODED, TINY:
        assert_as_pillow(FILES[name], *ours(rules, [FILES[name]]))


def exif_of(orientation, endian):
    exif = Image.Exif()
    exif.endian = endian
    exif[0x010F], exif[0x0112] = "A camera", orientation
    return exif.tobytes()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_exif_turns_it_upright(ours, format):
    files = [file_in("RGB", format, exif=exif_of(n, end)) for n in range(10) for end in "<>"]
    rows = [row.tobytes() for row in np.asarray(picture(53, 37))]
    files.append(png_of(53, 37, 8, 2, rows, after=[(b"eXIf", exif_of(6, ">")[6:])]))
    for file, image in zip(files, ours(DECODED, files), strict=True):
        assert np.array_equal(image, as_shown(file))
    assert image.size == (37, 53)


def test_many_sizes(ours):
    rng = random.Random(0)
    sizes = [
        (1, 1),
        (84, 84),
        (98, 85),
        (300, 1),
        (2, 300),
        (3000, 17),
        (19, 3000),
        (30, 3000),
        (1500, 1100),
    ]
    sizes += [(round(2 ** rng.uniform(2, 10)), round(2 ** rng.uniform(2, 10))) for _ in range(120)]
    for rules, count in (TINY, len(sizes)), (RELEASE, 24):
        files = [saved(picture(*size), compress_level=0) for size in sizes[:count]]
        for file, canvas in zip(files, ours(rules, files), strict=True):
            assert canvas.info["tokens"] <= rules[1]
            assert_as_pillow(file, canvas)


def test_the_goldens(ours):
    plans = safe_open(GOLDEN / "ops.safetensors", "np").get_tensor("real_image_plan").tolist()
    canvases = ours(RELEASE, [saved(Image.new("1", plan[:2])) for plan in plans])
    assert [[*c.size, c.info["tokens"]] for c in canvases] == [plan[2:] for plan in plans]
    pixels = safe_open(GOLDEN / "ref_image.safetensors", "np").get_tensor("pixels")
    assert np.array_equal(*ours(TINY, [(GOLDEN / "image.png").read_bytes()]), pixels)


def test_a_sliver_stays_visible(ours):
    for canvas in ours(TINY, [saved(Image.new("1", size)) for size in [(1, 65535), (65535, 1)]]):
        assert canvas.getextrema()[0] == (0, 127)
        assert canvas.info["tokens"] == 64


def test_too_many_pixels_are_refused_from_the_header(ours):
    jpeg, webp = bytearray(FILES["jpeg RGB"]), bytearray(FILES["webp lossless"])
    struct.pack_into(">2H", jpeg, jpeg.index(b"\xff\xc0") + 5, 8192, 8193)
    struct.pack_into("<I", webp, webp.index(b"VP8L") + 9, 8191 << 14 | 8192)
    for error in ours(TINY, [png_of(8193, 8192, 8, 2, []), jpeg, webp]):
        assert "8193 x 8192 pixels; the limit is 67108864" in error
    assert "65535 a side" in ours(TINY, [png_of(2**31 - 1, 1, 8, 2, [])])[0]


def test_other_files_are_named(ours):
    progressive = FILES["jpeg progressive"]
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    files = {
        "an empty file": b"",
        "a GIF": file_in("P", "GIF"),
        "an unknown format, expected a PNG, JPEG or WebP": b"<svg/>",
        "PNG is damaged: it is cut short": FILES["png RGB"][:-200],
        "Premature end of JPEG": FILES["jpeg RGB"][:-200],
        "WebP is damaged or cut short": FILES["webp RGB"][:-200],
        "more than 100 scans": progressive[:-2] + last_scan * 100 + progressive[-2:],
    }
    for words, error in zip(files, ours(TINY, list(files.values())), strict=True):
        assert words in error


def test_damaged_files_are_decoded_or_refused(ours):
    rng, files = random.Random(1), []
    turned = [file_in("RGB", format, exif=exif_of(6, "<")) for format in ["JPEG", "WEBP"]]
    for file in [*FILES.values(), *turned * 5] * 15:
        damaged = bytearray(file)
        for _ in range(rng.randint(1, 4)):
            damaged[
                rng.choice([rng.randrange(80), -rng.randrange(80), rng.randrange(len(file))])
            ] = rng.randrange(256)
        files.append(damaged)
    refused = sum(isinstance(result, str) for result in ours(TINY, files))
    assert 0 < refused < len(files)
