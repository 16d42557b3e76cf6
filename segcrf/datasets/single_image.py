"""The data set of ``--labels``: one image, stack or scene with one label file."""

from pathlib import Path

from segcrf.config import DataConfig
from segcrf.datasets.sources import DiscoveredDataset, Pair
from segcrf.io.decoding import remove_suffix
from segcrf.io.writer import is_unedited_output
from segcrf.runtime.errors import SegcrfError


def discover_single_image(data: DataConfig) -> DiscoveredDataset:
    """Pair the image ``data.path`` with the file ``data.labels``."""
    image_path = Path(data.path)
    labels_path = Path(data.labels or "")
    if labels_path.samefile(image_path):
        raise SegcrfError(f"--labels is the image {image_path} itself. Pass its mask or its polygons.")
    if is_unedited_output(labels_path):
        raise SegcrfError(
            f"{labels_path} is segcrf's own prediction, which is not ground truth until you have corrected it."
        )
    pair = Pair.from_files(remove_suffix(image_path).name, image_path, labels_path)
    return DiscoveredDataset("one image with its labels", [pair])
