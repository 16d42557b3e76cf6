"""Generated scenes whose classes cannot be separated by color alone.

Field and forest have the same colors and differ in texture, as do water and road. Boats and cars look identical, and
differ in what surrounds them.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from segcrf.runtime.files import write_atomically, write_text
from segcrf.runtime.seeds import create_rng

CLASSES = ("field", "forest", "water", "road", "boat", "car")
_FIELD, _FOREST, _WATER, _ROAD, _BOAT, _CAR = range(len(CLASSES))
_PALETTE = (0xC5D86D, 0x2E6F40, 0x3C91E6, 0x77777F, 0xFFD23F, 0xE84855)

_GREEN = (84, 128, 66)
_SLATE = (98, 116, 138)
_BACKGROUNDS = {
    _FIELD: (_GREEN, (2.5, 0.4)),
    _FOREST: (_GREEN, (2.0, 2.0)),
    _WATER: (_SLATE, (0.6, 4.0)),
    _ROAD: (_SLATE, (0.5, 0.5)),
}
"""Each background class's color, and the vertical and horizontal sigma of its texture."""


def generate_scene(rng: np.random.Generator, shape: tuple[int, int] = (144, 192)) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 RGB image (H, W, 3) and its uint8 labels (H, W)."""

    def draw_smooth_noise(sigma: float | tuple[float, float]) -> np.ndarray:
        noise = gaussian_filter(rng.normal(size=shape), sigma, mode="wrap")
        return (noise - noise.mean()) / noise.std()

    labels = np.argmax([draw_smooth_noise(26) for _ in _BACKGROUNDS], axis=0).astype(np.uint8)
    image = np.zeros((*shape, 3))
    for label, (color, sigma) in _BACKGROUNDS.items():
        texture = color + rng.normal(0, 6, 3) + 17 * draw_smooth_noise(sigma)[..., None]
        image[labels == label] = texture[labels == label]

    for background, vehicle in ((_WATER, _BOAT), (_ROAD, _CAR)) * max(1, round(labels.size / 14_000)):
        positions = np.argwhere(gaussian_filter((labels == background).astype(float), 8) > 0.9)
        if len(positions):
            y, x = positions[rng.choice(len(positions))]
            half_width = rng.uniform(9, 15)
            half_height = rng.uniform(5, 9)
            canvas = Image.new("1", shape[::-1])
            bounds = x - half_width, y - half_height, x + half_width, y + half_height
            ImageDraw.Draw(canvas).rounded_rectangle(bounds, radius=4, fill=1)
            labels[np.asarray(canvas)] = vehicle
            image[np.asarray(canvas)] = rng.normal((210, 120, 70), 16)
    return np.clip(image * rng.uniform(0.85, 1.15) + rng.normal(0, 3, image.shape), 0, 255).astype(np.uint8), labels


def write_scenes(root: Path, counts: dict[str, int], shape: tuple[int, int] = (144, 192)) -> None:
    """Write a data set with `counts` scenes in each split. Existing scenes are kept."""
    write_text(root / "classes.txt", "\n".join(CLASSES) + "\n")
    for split, count in counts.items():
        for index in range(count):
            paths = [root / split / directory / f"scene{index:02}.png" for directory in ("images", "masks")]
            if all(path.exists() for path in paths):
                continue
            image, mask = map(Image.fromarray, generate_scene(create_rng(0, split, index), shape))
            mask.putpalette(b"".join(color.to_bytes(3) for color in _PALETTE))
            for path, content in zip(paths, (image, mask), strict=True):
                with write_atomically(path) as temporary_path:
                    content.save(temporary_path, "PNG")
