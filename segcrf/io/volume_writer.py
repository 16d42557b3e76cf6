"""Write the outputs of a stack, a NIfTI volume or a scene in its own kind of file, in bounded memory."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segcrf.imaging.class_maps import compute_normalized_entropy
from segcrf.io.legend import Legend
from segcrf.io.rendering import convert_to_rgb, draw_overlay, quantize_to_uint8
from segcrf.io.scratch import create_scratch_array, release_pages
from segcrf.io.signatures import write_signed_path
from segcrf.io.volume import OutputStyle, Volume
from segcrf.io.writer import OUTPUT_SUFFIXES, check_replaceable, open_npy_writer
from segcrf.runtime.errors import SegcrfError
from segcrf.runtime.progress import log_message

_LABEL_DTYPES = (np.uint8, np.uint16, np.int16)
_MAX_UNCERTAINTY = 254
"""In a file with nodata pixels, which are 255."""


class PredictedWindow(NamedTuple):
    """A `box` of ``Volume.stored_shape``, whose shape "..." stands for.

    `probabilities` is float32 (..., L). `pixels` (..., B) are as the file has them, and `is_valid` is bool (...).
    """

    box: tuple[slice, ...]
    probabilities: np.ndarray
    pixels: np.ndarray
    is_valid: np.ndarray


def get_output_suffixes(volume: Volume) -> dict[str, str]:
    """Return the suffix of each kind of output. There is no "mask", since the labels hold the user's values."""
    suffixes = {kind: suffix.replace(".png", volume.output_suffix) for kind, suffix in OUTPUT_SUFFIXES.items()}
    del suffixes["mask"]
    return suffixes


def write_volume_outputs(
    paths: Mapping[str, Path],
    volume: Volume,
    windows: Iterable[PredictedWindow],
    legend: Legend,
    model_digest: str,
    display_ranges: list[list[float]],
) -> None:
    """Write the kinds of output in `paths`. `display_ranges` has each band's black and white, for the overlay."""
    shape = volume.stored_shape
    directory = paths["labels"].parent
    nodata_value, dtype = _choose_label_encoding(legend, volume)
    value_by_label = np.array(legend.values, dtype)
    arrays = {"labels": create_scratch_array(shape, dtype, directory)}
    for kind, own_shape in (("uncertainty", shape), ("overlay", (*shape, 3))):
        if kind in paths:
            arrays[kind] = create_scratch_array(own_shape, np.uint8, directory)
    has_nodata = volume.nodata_value is not None
    with ExitStack() as stack:
        if "probabilities" in paths:
            write_window = stack.enter_context(open_npy_writer(paths["probabilities"], (*shape, len(legend.names))))
        for box, probabilities, pixels, is_valid in windows:
            has_nodata = has_nodata or not is_valid.all()
            labels = probabilities.argmax(axis=-1)
            arrays["labels"][box] = np.where(is_valid, value_by_label[labels], dtype(nodata_value))
            if "uncertainty" in paths:
                uncertainty = quantize_to_uint8(compute_normalized_entropy(probabilities))
                arrays["uncertainty"][box] = np.where(is_valid, np.minimum(uncertainty, _MAX_UNCERTAINTY), 255)
            if "overlay" in paths:
                plane_labels = np.atleast_2d(labels.squeeze())
                rgb = convert_to_rgb(pixels.reshape(*plane_labels.shape, -1), display_ranges)
                overlay = draw_overlay(rgb, plane_labels, legend.palette).reshape(*labels.shape, 3)
                arrays["overlay"][box] = np.where(is_valid[..., None], overlay, 0)
            if "probabilities" in paths:
                write_window(box, np.where(is_valid[..., None], probabilities, np.float32(np.nan)))
            for array in arrays.values():
                release_pages(array)
        for path in paths.values():  # a user may have saved one while the batch ran
            check_replaceable(path)

    palette = None
    if dtype is np.uint8:
        palette = np.zeros((256, 3), np.uint8)
        palette[legend.values] = legend.palette[: len(legend.values)]
    name_by_value = dict(zip(legend.values, legend.names, strict=True))
    styles = {
        "labels": OutputStyle(nodata_value if has_nodata else None, palette, name_by_value),
        "uncertainty": OutputStyle(255 if has_nodata else None),
        "overlay": OutputStyle(0 if has_nodata else None),
    }
    for kind, array in arrays.items():
        with write_signed_path(paths[kind], model_digest if kind == "labels" else None) as temporary_path:
            volume.write_array(temporary_path, array, styles[kind])
        if (overview_path := Path(f"{paths[kind]}.ovr")).exists():
            log_message(f"{overview_path} shows the earlier {paths[kind].name}. Delete it, or build it again.")


def _choose_label_encoding(legend: Legend, volume: Volume) -> tuple[int, type[np.integer]]:
    """Return the nodata value and the smallest dtype. The input's own nodata value is kept where no class has it."""
    candidates = [0, 255, 65535, *range(1, 256)]
    if volume.nodata_value is not None and float(volume.nodata_value).is_integer():
        candidates.insert(0, int(volume.nodata_value))
    for nodata_value in candidates:
        values = [*legend.values, nodata_value]
        for dtype in _LABEL_DTYPES:
            limits = np.iinfo(dtype)
            if nodata_value not in legend.values and limits.min <= min(values) and max(values) <= limits.max:
                return nodata_value, dtype
    if max(legend.values) > np.iinfo(np.int32).max or min(legend.values) < 0:
        raise SegcrfError(f"The class values {min(legend.values)} to {max(legend.values)} do not fit a label file.")
    return -1, np.int32
