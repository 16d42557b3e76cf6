"""Draw the manual's two figures, demo.png and parameters.png, from generated scenes."""

import argparse
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter

import segcrf
from segcrf.io.images import read_image

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"

SKY, GROUND, HOUSE, POLE = range(4)
PALETTE = np.array([(120, 180, 230), (110, 170, 80), (200, 80, 60), (60, 50, 70)], np.uint8)

COLUMN_COUNT = 3
TITLE_HEIGHT = 22

PARAMETER_SWEEPS = {
    "smoothness": ((0, 2, 8), {"appearance": 0, "smoothness_sigma": 3}),
    "smoothness_sigma": ((1, 3, 10), {"appearance": 0, "smoothness": 5}),
    "appearance": ((0.5, 2, 8), {"smoothness": 0}),
    "appearance_sigma": ((3, 10, 60), {"smoothness": 0, "appearance": 5}),
    "colour_sigma": ((2, 13, 100), {"smoothness": 0, "appearance": 5, "appearance_sigma": 30}),
    "temperature": ((0.3, 1, 4), {}),
    "iterations": ((1, 3, 20), {"appearance": 4}),
    "theta1": ((2, 10, 50), {"smoothness": 0, "appearance": 0}),
    "theta2": ((0.5, 2, 8), {"smoothness": 0, "appearance": 0}),
}
"""For each parameter of `refine`: the values to show, and the other settings that isolate its effect."""


def save_panel_grid(panels: dict[str, np.ndarray], path: Path) -> None:
    """Save a grid of `panels`, which maps titles to uint8 images (H, W, 3) of one size."""
    panel_height, panel_width, _ = next(iter(panels.values())).shape
    cell_height = TITLE_HEIGHT + panel_height + 4
    cell_width = panel_width + 6
    row_count = math.ceil(len(panels) / COLUMN_COUNT)
    figure = Image.new("RGB", (COLUMN_COUNT * cell_width, row_count * cell_height), "white")
    for index, (title, panel) in enumerate(panels.items()):
        row, column = divmod(index, COLUMN_COUNT)
        left = column * cell_width
        top = row * cell_height
        ImageDraw.Draw(figure).text((left + 2, top + 3), title, "black", ImageFont.load_default(14))
        figure.paste(Image.fromarray(panel), (left, top + TITLE_HEIGHT))
    figure.save(path, optimize=True)


def generate_house_scene() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a uint8 image (H, W, 3), its uint8 labels (H, W), and logits (H, W, 4) as blurry as a network's."""
    canvas = Image.new("L", (200, 120), SKY)
    drawing = ImageDraw.Draw(canvas)
    drawing.polygon([(0, 85), (200, 72), (200, 120), (0, 120)], GROUND)
    drawing.polygon([(30, 98), (30, 52), (65, 22), (100, 52), (100, 98)], HOUSE)
    drawing.line([(150, 105), (150, 25), (128, 25)], POLE, width=4)
    labels = np.array(canvas)

    rng = np.random.default_rng(0)
    image = np.clip(PALETTE[labels] + rng.normal(0, 7, (*labels.shape, 3)), 0, 255).astype(np.uint8)
    one_hot_labels = np.eye(len(PALETTE))[labels]
    one_hot_labels[..., POLE] *= 2.2  # otherwise the blur would erase the thin pole
    noise = gaussian_filter(rng.normal(0, 11, one_hot_labels.shape), (3, 3, 0))
    return image, labels, 2.5 * gaussian_filter(one_hot_labels, (3.5, 3.5, 0)) + noise


def draw_parameters_figure(path: Path) -> None:
    image, labels, logits = generate_house_scene()
    panels = {"image": image, "truth": PALETTE[labels], "the scores' own labels": PALETTE[logits.argmax(axis=2)]}
    for parameter, (values, other_settings) in PARAMETER_SWEEPS.items():
        for value in values:
            result = segcrf.refine(image, logits=logits, params=other_settings | {parameter: value})
            panels[f"{parameter} = {value}"] = PALETTE[result.labels]
    save_panel_grid(panels, path)


def draw_demo_figure(demo_directory: Path, path: Path) -> None:
    model = segcrf.load(demo_directory / "run")
    image = read_image(demo_directory / "scenes/test/images/scene00.png").pixels
    labels = np.array(Image.open(demo_directory / "scenes/test/masks/scene00.png"))
    palette = model.legend.palette
    save_panel_grid({"scene": image, "truth": palette[labels], "segcrf": palette[model.predict(image).labels]}, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="a directory that `segcrf demo` wrote")
    parser.add_argument("--out", type=Path, default=DOCS_DIRECTORY, help="an existing directory; the default is docs/")
    options = parser.parse_args()
    draw_demo_figure(options.demo, options.out / "demo.png")
    draw_parameters_figure(options.out / "parameters.png")


if __name__ == "__main__":
    main()
