"""Pictures as cameras and editors save them, in folders as people keep them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from support import placeholders, run

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
CLASSIFIER = """
nodes:
  side: 2
  x: placeholder(float32, [batch, side * 1, side * 1, 1])
  y: placeholder(int32, [batch])
  varied: random_brightness(random_crop(random_shift(random_flip(x), 1, EDGE), 2, 2), 0.01)
  logits: dense(flatten(varied) / 100 - 1, class_count(y))
  answer: class_name(argmax(logits), y)
  loss: reduce_mean(sparse_softmax_cross_entropy_with_logits(y, logits))
  accuracy: accuracy(y, logits)
outputs: [answer]
train: {loss: loss, metrics: [accuracy], data: %s, epochs: 30, optimizer: {name: sgd, learning_rate: 0.5}}
"""


def fed(tfl, source, shape):
    graph = f"nodes:\n  x: placeholder(uint8, {shape})"
    outcome = tfl("run", "g.yaml", "--feed", f"x=@{source}", "--json", graph=graph)
    return outcome.err if outcome.code else np.array(outcome.json["x"])


def save(name, grey):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (5, 3), grey).save(name)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("[b, 4, 6, 3]", RGB[None]),
        ("[b, h, w, 3]", RGB[None]),
        ("[4, 6, 3]", RGB),
        ("[1, 3, 4, 6]", RGB.transpose(2, 0, 1)[None]),
        ("[b, 72]", RGB.reshape(1, -1)),
        ("[b, 4, 6]", np.asarray(Image.fromarray(RGB).convert("L"))[None]),
        ("[b, 2, w, 3]", np.asarray(Image.fromarray(RGB).resize((3, 2), Image.Resampling.BILINEAR))[None]),
    ],
)
def test_a_picture_takes_the_placeholders_shape(tfl, shape, expected):
    Image.fromarray(RGB).save("a.png")
    np.testing.assert_array_equal(fed(tfl, "a.png", shape), expected, strict=False)


def test_cropping_and_padding_keep_the_proportions(tfl):
    Image.fromarray(RGB).save("a.png")
    np.testing.assert_array_equal(fed(tfl, "{file: a.png, resize: crop}", "[4, 4, 3]"), RGB[:, 1:5])
    np.testing.assert_array_equal(
        fed(tfl, "{file: a.png, resize: pad}", "[6, 6, 3]"), np.pad(RGB, [(1, 1), (0, 0), (0, 0)])
    )


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.tif"])
def test_a_picture_is_read_as_it_is_shown(tfl, name):
    upright = np.zeros((48, 32, 3), np.uint8)
    upright[:16, :16] = 255
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(name, exif=exif, lossless=True)
    np.testing.assert_allclose(fed(tfl, name, "[h, w, 3]"), upright, atol=8)


def test_modes(tfl):
    palette = Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    for image, name, options, colour in [
        (palette, "a.png", {}, [10, 20, 30]),
        (palette, "a.gif", {"transparency": 1}, [255, 255, 255]),
        (Image.new("RGBA", (2, 2), (0, 0, 100, 51)), "a.png", {}, [204, 204, 224]),
        (Image.new("LA", (2, 2), (7, 255)), "a.png", {}, [7, 7, 7]),
        (Image.new("I;16", (2, 2), 257 * 9), "a.png", {}, [9, 9, 9]),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "a.jpg", {}, [0, 255, 255]),
    ]:
        image.save(name, **options)
        assert fed(tfl, name, "[2, 2, 3]")[0, 0].tolist() == colour


def tiff(name, data, **changes):
    """Two pixels in a row."""
    numbers = {"bits": 258, "photometric": 262, "samples": 277, "planar": 284, "format": 339}
    tags = {256: 2, 257: 1, 259: 1, 262: 1, 273: 8, 278: 1, 279: len(data)}
    tags |= {numbers[key]: value for key, value in changes.items()}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    head = b"II*\0" + struct.pack("<I", 8 + len(data))
    Path(name).write_bytes(head + data + struct.pack("<H", len(tags)) + entries + bytes(4))
    return name


def png(name, data, bits, colour, transparent):
    header = struct.pack(">IIBB3x", 2, 1, bits, colour)
    chunks = [b"IHDR" + header, b"tRNS" + transparent, b"IDAT" + zlib.compress(b"\0" + data), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks if c != b"tRNS")
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return name


def test_a_files_depth_and_polarity_are_obeyed(tfl):
    for name, expected in [
        (tiff("a.tif", bytes([0x33, 0x3F, 0xFF, 0]), bits=12), [51, 255]),
        (tiff("b.tif", struct.pack("<HH", 65535, 257 * 55), bits=16, photometric=0), [0, 200]),
        (tiff("c.tif", bytes([255, 55]), bits=8, photometric=0), [0, 200]),
        (png("a.png", struct.pack(">HH", 2570, 2571), 16, 0, struct.pack(">H", 2570)), [255, 10]),
        (png("b.png", bytes([0x12]), 4, 0, b"\0\1"), [255, 34]),
        (png("c.png", bytes([0b01100000]), 2, 0, b"\0\1"), [255, 170]),
        (png("d.png", struct.pack(">6H", *[257 * 7] * 3, *[65535] * 3), 16, 2, b""), [7, 255]),
    ]:
        assert fed(tfl, name, "[1, 1, 2, 1]").ravel().tolist() == expected, name


def test_a_16_bit_picture_is_turned_too(tfl):
    (exif := Image.Exif())[0x0112] = 3
    Image.fromarray(np.uint16([[0, 65535]])).save("a.png", exif=exif)
    assert fed(tfl, "a.png", "[1, 1, 2]").ravel().tolist() == [255, 0]


def test_samples_that_cannot_be_shown_are_refused(tfl):
    Image.new("L", (2, 1)).save("stack.tif", save_all=True, append_images=[Image.new("L", (2, 1), 9)])
    for name, words in [
        (tiff("a.tif", bytes(2), bits=8, format=2), "signed"),
        (tiff("b.tif", bytes(4), bits=16, format=2), "signed"),
        (tiff("c.tif", bytes(8), bits=32), "32-bit"),
        (tiff("d.tif", bytes(8), bits=32, format=3), "floats"),
        (tiff("e.tif", bytes(12), bits=16, samples=3, planar=2, photometric=2), "planes"),
        (tiff("f.tif", bytes(4), bits=10), "cannot decode"),
        (png("a.png", bytes(12), 16, 2, bytes(6)), "transparent"),
        ("stack.tif", "stack of pages"),
    ]:
        assert words in fed(tfl, name, "[1, 1, 2, 1]"), name


@pytest.mark.parametrize(("resize", "orientation"), [("stretch", 1), ("stretch", 3), ("crop", 6), ("pad", 7)])
def test_a_large_jpeg_is_resized_from_all_its_pixels(tfl, resize, orientation):
    squares = np.add.outer(np.arange(1001) // 70, np.arange(1297) // 90) % 2 * 255
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(squares.astype(np.uint8)).save("a.jpg", exif=exif)
    resized = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}[resize]
    expected = resized(ImageOps.exif_transpose(Image.open("a.jpg")), (28, 24), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(fed(tfl, f"{{file: a.jpg, resize: {resize}}}", "[1, 24, 28]")[0], expected)


def test_a_damaged_or_huge_picture_is_named(tfl):
    Image.fromarray(RGB).save("a.png")
    whole = Path("a.png").read_bytes()
    Path("cut.png").write_bytes(whole[:60])
    Path("page.jpg").write_text("<html>")
    header = b"IHDR" + struct.pack(">II", 50000, 50000) + whole[24:29]
    Path("huge.png").write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
    for name, message in [("cut.png", "is damaged"), ("page.jpg", "is damaged"), ("huge.png", "has 50,000 x 50,000")]:
        assert f"{name} {message}" in fed(tfl, name, "[2, 2, 3]")


@pytest.mark.parametrize(
    "data",
    [
        "{x: {folder: d}, y: {folder: d, labels: true}}",
        "{x: {file: t.csv, columns: [path], folder: d}, y: {file: t.csv, columns: [kind]}}",
    ],
)
def test_from_a_folder_or_a_table_of_paths_to_named_answers(tfl, data):
    for name, grey in {"d/dark/a.png": 0, "d/dark/more/b.JPG": 20, "d/light/c.png": 250, "new/=z.png": 240}.items():
        save(name, grey)
    for name in ("d/notes.txt", "d/dark/._a.png", "d/.DS_Store"):
        Path(name).write_text("no picture")
    Path("t.csv").write_text("path,kind\ndark/a.png,dark\ndark\\more\\b.JPG,dark\nlight/c.png,light\n")
    trained = tfl("train", "g.yaml", "--json", graph=CLASSIFIER % data)
    assert trained.json["metrics"]["accuracy"] == 1 and ("passed over 1 file" in trained.err) == ("labels" in data)
    flags = ["--restore", "runs/g"]
    tfl("optimize", "g.yaml", "--freeze", "runs/g", "-o", "f.yaml")
    tfl("convert", "g.yaml", *flags, "-o", "m.onnx")
    for model in (["g.yaml", *flags], ["f.yaml"], ["m.onnx"]):
        assert tfl("predict", *model, "new").out == "path,answer\nnew/=z.png,light\n"
    assert tfl("predict", "g.yaml", "{file: t.csv, folder: d}", *flags).out.endswith("light/c.png,light\n")
    assert tfl("run", "g.yaml", "--feed", "x=@new", "--batch-size", 1, "--json", *flags).json == {"answer": ["light"]}
    assert tfl("eval", "g.yaml", "d" if "labels" in data else "t.csv", "--json", *flags).json["accuracy"] == 1


def test_a_graph_reads_no_picture_outside_its_folder(tfl, tmp_path_factory):
    save(outside := tmp_path_factory.mktemp("outside") / "a.png", 0)
    Path("d/cat").mkdir(parents=True)
    Path("d/cat/a.png").symlink_to(outside)
    graph = CLASSIFIER % "{x: {folder: d}, y: {folder: d, labels: true}}"
    assert "lies outside" in tfl("train", "g.yaml", graph=graph).err
    assert tfl("train", "g.yaml", "--root", outside.parent, "--epochs", 1).code == 0


def test_writing(tfl):
    np.save("x.npy", RGB.transpose(2, 0, 1)[None] / 255)
    outcome = tfl("run", "g.yaml", "--feed", "x=@x.npy", "-o", "x.png", graph="nodes: {x: placeholder()}")
    np.testing.assert_array_equal(Image.open("x.png"), RGB)
    assert "from 0 to 1" in outcome.err
    assert "not one picture" in tfl("run", "g.yaml", "-o", "x.png", graph="nodes: {x: 'ones([2, 5, 5, 3])'}").err


def test_augmentation_acts_on_each_picture_and_only_in_training():
    x = np.tile(np.arange(1, 21, dtype=np.float32).reshape(1, 4, 5, 1), (200, 1, 1, 1))
    calls = ["random_flip(x)", "random_shift(x, 1)", "random_crop(x, 2, 3)", "random_brightness(x, 0.1, 21)"]
    nodes = placeholders({"x": x}) | dict(zip("fscb", calls, strict=True))
    plain, varied = run(nodes, {"x": x}), run(nodes, {"x": x}, training=True)
    assert all((plain[name] == x).all() for name in "fsb") and (plain["c"] == x[:, 1:3, 1:4]).all()
    padded = np.pad(x[0], [(1, 1), (1, 1), (0, 0)])
    for name, pictures in {
        "f": [x[0], x[0, :, ::-1]],
        "s": [padded[i : i + 4, j : j + 5] for i in range(3) for j in range(3)],
        "c": [x[0, i : i + 2, j : j + 3] for i in range(3) for j in range(3)],
    }.items():
        assert {picture.tobytes() for picture in varied[name]} == {picture.tobytes() for picture in pictures}
    change = varied["b"][:, 2, 0, 0] - 11
    np.testing.assert_allclose(varied["b"], (x + change[:, None, None, None]).clip(0, 21), atol=1e-5)
    assert 1.9 < np.abs(change).max() <= 2.1
