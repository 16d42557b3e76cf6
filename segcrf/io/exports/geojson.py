"""GeoJSON, as QGIS opens it: a polygon with its holes for each region, in the scene's own coordinates.

An image without a georeference has `PIXEL_TRANSFORM`. Its copy states that too, so every reader aligns the two.
"""

import json
import warnings
from pathlib import Path

import numpy as np

from segcrf.io.exports.definition import ExportedPlane, ExportFormat
from segcrf.io.exports.images import GDAL_CACHE_BYTES, PIXEL_TRANSFORM, write_geotiff
from segcrf.io.receipts import write_with_receipt
from segcrf.runtime.limits import UNLABELED


def _write_features(directory: Path, plane: ExportedPlane) -> None:
    import rasterio
    from rasterio.errors import NotGeoreferencedWarning
    from rasterio.features import shapes

    matrix = np.reshape(plane.geometry.transform or PIXEL_TRANSFORM, (2, 3)).T
    header: dict[str, object] = {"type": "FeatureCollection"}
    if plane.geometry.crs is not None:
        header["crs"] = {"type": "name", "properties": {"name": _format_crs(plane.geometry.crs)}}
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # catch_warnings is not thread-safe
    with (
        rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES),
        rasterio.open(plane.label_file.path) as dataset,
        write_with_receipt(directory / f"{plane.name}.geojson") as path,
        path.open("w") as file,
    ):
        file.write(json.dumps(header).removesuffix("}") + ', "features": [')
        separator = "\n"
        # A polygon that joins regions at a corner is invalid in a GIS, so only sides connect pixels.
        for polygon, label in shapes(rasterio.band(dataset, 1), connectivity=4):
            if label != UNLABELED:
                rings = [(np.array(ring) @ matrix[:2] + matrix[2]).tolist() for ring in polygon["coordinates"]]
                feature = {
                    "type": "Feature",
                    "properties": {"class": plane.legend.names[int(label)], "value": plane.legend.values[int(label)]},
                    "geometry": {"type": "Polygon", "coordinates": rings},
                }
                file.write(separator + json.dumps(feature))
                separator = ",\n"
        file.write("\n]}\n")


def _format_crs(text: str) -> str:
    """Name a CRS as GDAL does in GeoJSON. It also reads WKT, for one that has no code."""
    from rasterio.crs import CRS

    crs = CRS.from_user_input(text)
    code = crs.to_epsg(confidence_threshold=100)
    if code == 4326:
        return "urn:ogc:def:crs:OGC:1.3:CRS84"  # the same, with the longitude first
    return crs.to_wkt() if code is None else f"urn:ogc:def:crs:EPSG::{code}"


FORMAT = ExportFormat(".", write_geotiff, _write_features, is_for_maps=True)
