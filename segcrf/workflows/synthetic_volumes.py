"""A generated microscope stack and a generated map, with a few labels each, for the tutorials."""

import json
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter, minimum_filter

from segcrf.io.volumes import report_missing_extra
from segcrf.runtime.seeds import create_rng

_STACK_SHAPE = (12, 128, 128)
_PAINTED_SLICES = [2, 6, 9]
_MAP_SHAPE = (160, 200)
_REFLECTANCES = {"field": (500, 900, 1100, 2400), "forest": (300, 600, 400, 3600), "water": (600, 500, 300, 150)}
"""The blue, green, red and near-infrared reflectance of each class, times 10,000."""
_POLYGON_RADIUS = 5
_POLYGONS_PER_CLASS = 6
_NODATA_VALUE = -9999


def write_example_stack(directory: str | Path) -> np.ndarray:
    """Write ``cells.tif`` and ``scribbles.tif`` into the new `directory`. Return the true labels, uint8 (Z, H, W).

    The labels are 1 for the medium, 2 for cytoplasm and 3 for nuclei.
    """
    directory = Path(directory)
    directory.mkdir(parents=True)
    rng = create_rng(0, "stack")
    density = gaussian_filter(rng.normal(size=_STACK_SHAPE), (2.5, 10, 10), mode="wrap")
    labels = (1 + np.digitize(density, np.quantile(density, [0.55, 0.85]))).astype(np.uint8)
    image = rng.normal(np.array([0, 400, 1100, 2200])[labels], 200).clip(0, 4095).astype(np.uint16)
    scribbles = np.zeros_like(labels)
    for row in range(14, _STACK_SHAPE[1], 32):
        scribbles[_PAINTED_SLICES, row : row + 3] = labels[_PAINTED_SLICES, row : row + 3]
    metadata = {"axes": "ZYX", "spacing": 2.0, "unit": "um"}
    for name, array in (("cells.tif", image), ("scribbles.tif", scribbles)):
        tifffile.imwrite(directory / name, array, imagej=True, resolution=(2, 2), metadata=metadata)
    return labels


def write_example_map(directory: str | Path) -> np.ndarray:
    """Write ``scene.tif`` and ``training.geojson`` into the new `directory`. Return the true labels, uint8 (H, W).

    The labels are 1 for field, 2 for forest, 3 for water, and 0 in the scene's nodata corner.
    """
    directory = Path(directory)
    with report_missing_extra("geo", directory / "scene.tif"):
        import rasterio
        from rasterio.warp import transform_geom
    directory.mkdir(parents=True)
    rng = create_rng(0, "map")
    labels = 1 + gaussian_filter(rng.normal(size=(3, *_MAP_SHAPE)), (0, 14, 14), mode="wrap").argmax(axis=0)
    bands = rng.normal(np.array(list(_REFLECTANCES.values()))[labels - 1], 200).astype(np.int16)
    labels[np.indices(_MAP_SHAPE).sum(axis=0) < 40] = 0
    bands[labels == 0] = _NODATA_VALUE
    crs = "EPSG:32633"
    transform = rasterio.Affine(10, 0, 500_000, 0, -10, 5_300_000)
    profile = {"height": _MAP_SHAPE[0], "width": _MAP_SHAPE[1], "count": 4, "dtype": "int16", "nodata": _NODATA_VALUE}
    with rasterio.open(directory / "scene.tif", "w", "GTiff", crs=crs, transform=transform, **profile) as dataset:
        dataset.write(np.moveaxis(bands, 2, 0))

    square = _POLYGON_RADIUS * np.array([[-1, -1], [-1, 1], [1, 1], [1, -1], [-1, -1]])
    features = []
    for value, name in enumerate(_REFLECTANCES, 1):
        centers = np.argwhere(minimum_filter(labels == value, 2 * _POLYGON_RADIUS + 1, mode="constant"))
        for center in rng.choice(centers, _POLYGONS_PER_CLASS):
            ring = [transform @ (column, row) for row, column in (center + square).tolist()]
            geometry = transform_geom(crs, "EPSG:4326", {"type": "Polygon", "coordinates": [ring]})
            features.append({"type": "Feature", "properties": {"class": name}, "geometry": geometry})
    collection = {"type": "FeatureCollection", "features": features}
    (directory / "training.geojson").write_text(json.dumps(collection), encoding="utf-8")
    return labels.astype(np.uint8)
