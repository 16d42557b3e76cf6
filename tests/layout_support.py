"""Four images with two rectangular objects each, which the layout tests write in every format."""

import base64
import io
import json

import numpy as np
from PIL import Image
from support import open_dataset, save_image

CLASS_NAMES = ["background", "cat", "dog"]
STEMS = ["a", "b", "c", "d"]
HEIGHT = 40
WIDTH = 50
IMAGES = dict(
    zip(STEMS, np.random.default_rng(0).integers(256, size=(4, HEIGHT, WIDTH, 3), dtype=np.uint8), strict=True)
)
BOXES = {stem: {"cat": (2 + i, 4, 24, 30), "dog": (28, 6 + i, 47, 37)} for i, stem in enumerate(STEMS)}
"""Left, top, right and bottom, the last two exclusive."""


def create_mask(stem):
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for name, (left, top, right, bottom) in BOXES[stem].items():
        labels[top:bottom, left:right] = CLASS_NAMES.index(name)
    return labels


def get_vertices(box):
    left, top, right, bottom = box
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def format_path(template, stem):
    return template.format(stem, stem, split="test" if stem == "d" else "train")


def write_images(root, image_template, mask_template=None, get_mask=create_mask):
    for stem in STEMS:
        save_image(root / format_path(image_template, stem), IMAGES[stem])
        if mask_template:
            save_image(root / format_path(mask_template, stem), get_mask(stem))


def write_text(path, content):
    """Write a string without newline translation, or anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8", newline="")
    return path


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def count_run_lengths(values):
    """Return the lengths of the alternating runs of False and True."""
    boundaries = np.flatnonzero(np.diff(values, prepend=False))
    return np.diff(boundaries, prepend=0, append=len(values)).tolist()


def assert_dataset(root, class_names=None, test_stem=None, get_mask=create_mask, **settings):
    """Open the data set, and assert that it has the four images with their exact labels."""
    dataset = open_dataset(root, **settings)
    assert len(dataset.items) == 4
    for item in dataset.items:
        (stem,) = (stem for stem in STEMS if np.array_equal(IMAGES[stem], item.pair.image.read().pixels))
        np.testing.assert_array_equal(item.read_labels(), get_mask(stem))
        assert test_stem is None or (item.pair.split == "test") == (stem == test_stem)
    assert class_names is None or dataset.legend.names == class_names
    return dataset
