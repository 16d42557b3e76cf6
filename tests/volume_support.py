"""Small stacks, volumes and scenes, and a writer that needs no model."""

import json

import numpy as np
import rasterio
import tifffile
from rasterio.warp import transform_geom
from support import MINIMAL_OPTIONS, open_dataset

from segcrf.io.legend import Legend
from segcrf.io.volume_writer import PredictedWindow, get_output_suffixes, write_volume_outputs

TRAINING_OPTIONS = [
    *MINIMAL_OPTIONS,
    '--set=superpixels.levels=[{method="kmeans",spacing=6}]',
    "--set=network.steps=400",
]
CRS = "EPSG:32633"
TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 5_300_000)
BOXES = {1: (2, 2, 12, 10), 2: (20, 4, 36, 12), 3: (6, 18, 30, 28)}  # left, top, right, bottom
LEGEND = Legend(
    names=["a", "b", "c"],
    colors=[0xFF0000, 0x00FF00, 0x0000FF],
    values=[1, 2, 7],
    encoding="value",
    label_by_value={1: 0, 2: 1, 7: 2},
    label_by_color={},
    label_by_name={},
    default_label=None,
)


def create_labels(depth=6):
    """Return uint8 class indices (`depth`, 30, 40) without any symmetry."""
    z, y, x = np.indices((depth, 30, 40))
    return np.uint8((x > 12 + z) + (x > 12 + z) * (y > 18 - z) * 1)


def create_image(labels, seed=0):
    """Return uint8 noise around 60, 130 and 200 for the `labels` 0, 1 and 2."""
    return np.uint8(60 + 70 * labels + np.random.default_rng(seed).integers(-9, 10, labels.shape))


def write_tiff(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, array, **{"photometric": "minisblack"} | options)
    return path


def write_scene(path, bands, **options):
    """Write `bands` (B, H, W)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    profile = {"driver": "GTiff", "crs": CRS, "transform": TRANSFORM, "dtype": bands.dtype} | layout | options
    with rasterio.open(path, "w", **profile) as dataset:
        dataset.write(bands)
    return path


def create_polygon(box, crs=CRS):
    left, top, right, bottom = box
    ring = [TRANSFORM @ corner for corner in [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]]
    return transform_geom(CRS, crs, {"type": "Polygon", "coordinates": [ring]})


def write_geojson(path, boxes, crs="EPSG:4326", **columns):
    features = [
        {
            "type": "Feature",
            "properties": {name: values[index] for name, values in columns.items()},
            "geometry": create_polygon(box, crs),
        }
        for index, box in enumerate(boxes)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def open_labeled(image_path, labels_path, **settings):
    return open_dataset(image_path, labels=str(labels_path), **settings)


def read_item_labels(dataset):
    return np.stack([item.read_labels() for item in dataset.items])


def write_thresholded(volume, directory, kinds=("labels",)):
    """Write the outputs of a classifier that inverts `create_image` on the first band. Return their paths by kind."""
    windows = []
    height, width = volume.plane_shape
    for index in range(volume.plane_count):
        for window in [(slice(0, 11), slice(0, width)), (slice(11, height), slice(0, width))]:
            raster = volume.read_image(index, window)
            probabilities = np.eye(3, dtype=np.float32)[np.digitize(raster.pixels[..., 0], [95, 165])]
            is_valid = np.ones(raster.pixels.shape[:2], bool) if raster.is_valid is None else raster.is_valid
            arrays = map(volume.to_stored_axes, (probabilities, raster.pixels, is_valid))
            windows.append(PredictedWindow(volume.to_stored_box(index, window), *arrays))
    paths = {kind: directory / f"out{get_output_suffixes(volume)[kind]}" for kind in kinds}
    write_volume_outputs(paths, volume, windows, LEGEND, "digest", [[0, 255]] * volume.band_count)
    return paths


def encode_values(labels):
    return np.uint8(LEGEND.values)[labels]
