"""Write one image's output files from its class probabilities, without replacing anyone else's file."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from segcrf.imaging.class_maps import compute_normalized_entropy
from segcrf.io import png
from segcrf.io.rendering import draw_overlay, encode_user_mask, get_default_palette, quantize_to_uint8
from segcrf.io.signatures import has_valid_signature, write_signed
from segcrf.runtime.errors import SegcrfError

OUTPUT_SUFFIXES = {
    "labels": ".png",
    "mask": ".mask.png",
    "overlay": ".overlay.png",
    "uncertainty": ".uncertainty.png",
    "probabilities": ".probabilities.npy",
}
"""The kinds of output, each with its file suffix for a 2D image."""

VOLUME_OUTPUT_SUFFIXES = {kind: f".{kind}.npy" for kind in ("labels", "uncertainty", "probabilities")}

type _Window = tuple[slice, ...]


def write_outputs(
    paths: Mapping[str, Path],
    shape: tuple[int, ...],
    windows: Iterable[tuple[_Window, np.ndarray]],
    producer: png.Producer,
    get_rgb: Callable[[], np.ndarray],
) -> np.ndarray:
    """Write the kinds of output in `paths`, and return the labels, uint8 or uint16 of shape ``shape[:-1]``.

    `windows` partition float32 probabilities of `shape` (..., L), which are never in memory all at once.
    `get_rgb` returns the image as uint8 (H, W, 3), for the overlay. A volume's paths end in ``.npy``.
    """
    is_volume = len(shape) > 3
    labels = np.empty(shape[:-1], np.min_scalar_type(shape[-1] - 1))
    uncertainty = np.empty(shape[:-1], np.float32 if is_volume else np.uint8)
    with ExitStack() as stack:
        if "probabilities" in paths:
            write_window = stack.enter_context(open_npy_writer(paths["probabilities"], shape))
        for window, probabilities in windows:
            labels[window] = probabilities.argmax(axis=-1)
            if "uncertainty" in paths:
                entropy = compute_normalized_entropy(probabilities)
                uncertainty[window] = entropy if is_volume else quantize_to_uint8(entropy)
            if "probabilities" in paths:
                write_window(window, probabilities)
        for path in paths.values():  # a user may have saved one while the batch ran
            check_replaceable(path)

    if is_volume:
        for kind, values in (("labels", labels), ("uncertainty", uncertainty)):
            if kind in paths:
                with write_signed(paths[kind]) as file:
                    np.save(file, values)
        return labels

    legend = producer.legend
    png.write_labels(paths["labels"], labels, legend, producer.model_digest)
    if "mask" in paths:
        if legend is None:
            paths["mask"].unlink(missing_ok=True)  # it belongs to the labels that were just replaced
        else:
            png.write_png(paths["mask"], encode_user_mask(labels, legend))
    if "uncertainty" in paths:
        png.write_png(paths["uncertainty"], Image.fromarray(uncertainty))
    if "overlay" in paths:
        palette = get_default_palette(shape[-1]) if legend is None else legend.palette
        png.write_png(paths["overlay"], Image.fromarray(draw_overlay(get_rgb(), labels, palette)))
    return labels


def check_replaceable(path: Path) -> None:
    """Raise an error if writing to `path` would destroy a file that is not an unedited output."""
    if os.path.lexists(path) and not is_unedited_output(path):
        raise SegcrfError(
            f"{path} exists, and segcrf did not write it, or it was edited since. Choose another --out, or move it."
        )


def is_unedited_output(path: Path) -> bool:
    """Return whether segcrf wrote the file at `path`, and it holds nobody else's work."""
    if path.suffix.lower() == ".png":
        return png.is_unedited_png(path) or (png.is_segcrf_png(path) and not png.is_valid_png(path))
    return has_valid_signature(path) or _matches_unsigned_labels(path)


def _matches_unsigned_labels(path: Path) -> bool:
    """Recognize the probabilities of a release that wrote no signature, by the label PNG that it wrote with them."""
    labels_path = path.with_name(path.name.removesuffix(OUTPUT_SUFFIXES["probabilities"]) + OUTPUT_SUFFIXES["labels"])
    if not png.is_unsigned_segcrf_png(labels_path):
        return False
    try:
        probabilities = np.lib.format.open_memmap(path, mode="r")
    except OSError, ValueError:
        return False
    with Image.open(labels_path) as image:
        labels = np.asarray(image)
    if probabilities.dtype != np.float32 or probabilities.shape[:-1] != labels.shape:
        return False
    return np.array_equal(probabilities.argmax(axis=-1), labels)


@contextmanager
def open_npy_writer(path: Path, shape: tuple[int, ...]) -> Iterator[Callable[[_Window, np.ndarray], None]]:
    """Yield a function that writes one window (..., L) of a float32 ``.npy`` file of `shape`."""
    with write_signed(path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        data_offset = file.tell()
        strides = [4 * math.prod(shape[axis + 1 :]) for axis in range(len(shape) - 1)]

        def write_window(window: _Window, values: np.ndarray) -> None:
            window_offset = data_offset + math.sumprod([span.start for span in window], strides)
            for row_index in np.ndindex(values.shape[:-2]):
                file.seek(int(window_offset + math.sumprod(row_index, strides[:-1])))
                file.write(values[row_index].astype("<f4").tobytes())

        yield write_window
