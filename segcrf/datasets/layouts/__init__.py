"""A layout is a function from a directory listing to its data set, or to None if the files are arranged otherwise."""

from collections.abc import Callable

from segcrf.datasets.layouts.cityscapes import discover_cityscapes
from segcrf.datasets.layouts.class_masks import discover_class_masks
from segcrf.datasets.layouts.coco import discover_coco
from segcrf.datasets.layouts.cvat import discover_cvat
from segcrf.datasets.layouts.davis import discover_davis
from segcrf.datasets.layouts.directories import discover_directories
from segcrf.datasets.layouts.label_studio import discover_label_studio
from segcrf.datasets.layouts.labelme import discover_labelme
from segcrf.datasets.layouts.msrc import discover_msrc
from segcrf.datasets.layouts.stanford import discover_stanford
from segcrf.datasets.layouts.voc import discover_voc
from segcrf.datasets.layouts.yolo import discover_yolo
from segcrf.datasets.sources import DirectoryListing, DiscoveredDataset

LAYOUTS: list[Callable[[DirectoryListing], DiscoveredDataset | None]] = [
    discover_msrc,
    discover_voc,
    discover_stanford,
    discover_cityscapes,
    discover_davis,
    discover_yolo,
    discover_directories,
    discover_coco,
    discover_labelme,
    discover_cvat,
    discover_label_studio,
    discover_class_masks,
]
"""The first layout that returns a data set is used."""
