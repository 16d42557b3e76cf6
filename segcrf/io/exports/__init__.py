"""Exports: predictions as pre-labels, in the formats that annotation tools import."""

from segcrf.io.exports import coco, geojson, labelme, yolo
from segcrf.io.exports.definition import ExportFormat

EXPORTS: dict[str, ExportFormat] = {
    "coco": coco.FORMAT,
    "labelme": labelme.FORMAT,
    "yolo": yolo.FORMAT,
    "geojson": geojson.FORMAT,
}
