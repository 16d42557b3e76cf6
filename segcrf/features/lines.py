"""Responses to thin lines, such as cracks, membranes and roads, on the word grid (h, w).

A round filter that is wide enough to tell a line from noise also responds beside the line. A mean along the line
suppresses the noise without widening it.
"""

import functools

import cv2
import numpy as np

from segcrf.kernels.jit import compile_kernel

_ORIENTATION_COUNT = 8

_SCALES = ((3, 1.5), (8, 3.0))
"""Half of a line's length, and the σ of the surroundings that it is compared with, in steps of the word grid."""

LINE_RESPONSE_COUNT = 4 * len(_SCALES)


def compute_line_responses(lightness: np.ndarray) -> list[np.ndarray]:
    """Return `LINE_RESPONSE_COUNT` float32 planes, from about 0 to 255, for float32 `lightness` (h, w).

    Each scale has the contrast of the brightest and of the darkest line through a point, and how far each of the two
    is from the mean over all orientations. Roots distribute the weak responses over the range of uint8.
    """
    responses = []
    for radius, sigma in _SCALES:
        contrast = lightness - cv2.GaussianBlur(lightness, (0, 0), sigma)
        statistics = np.empty((3, *contrast.shape), np.float32)
        _summarize_line_means(np.pad(contrast, radius, mode="reflect"), draw_lines(radius), statistics)
        *extremes, mean = statistics
        responses += [128 + np.copysign(30 * np.sqrt(np.abs(extreme)), extreme) for extreme in extremes]
        responses += [50 * np.sqrt(np.abs(extreme - mean)) for extreme in extremes]
    return responses


@functools.cache
def draw_lines(radius: int) -> np.ndarray:
    """Return bool (orientations, 2 `radius` + 1, 2 `radius` + 1): the points of each line through the center."""
    lines = np.zeros((_ORIENTATION_COUNT, 2 * radius + 1, 2 * radius + 1), bool)
    for index, line in enumerate(lines):
        angle = np.pi * index / _ORIENTATION_COUNT
        end = np.rint(radius * np.array([np.sin(angle), np.cos(angle)]))
        ys, xs = radius + np.rint(np.linspace(-end, end, 2 * int(np.abs(end).max()) + 1)).astype(int).T
        line[ys, xs] = True
    return lines


@compile_kernel
def _summarize_line_means(padded: np.ndarray, lines: np.ndarray, out: np.ndarray) -> None:
    """Write the maximum, minimum and mean, over the `lines`, of the mean along a line to float32 `out` (3, h, w).

    `padded` is float32 (h + 2 r, w + 2 r), for `lines` of the radius r. OpenCV would filter with their zeros too.
    """
    points = [np.argwhere(line) for line in lines]
    sums = np.empty(out.shape[2], np.float32)
    for y in range(out.shape[1]):
        maxima = out[0, y]
        minima = out[1, y]
        means = out[2, y]
        maxima[:] = -np.inf
        minima[:] = np.inf
        means[:] = 0
        for line_points in points:
            sums[:] = 0
            for point in line_points:
                source = padded[y + point[0], point[1] :]
                for x in range(len(sums)):
                    sums[x] += source[x]
            for x in range(len(sums)):
                line_mean = sums[x] * np.float32(1 / len(line_points))
                maxima[x] = max(maxima[x], line_mean)
                minima[x] = min(minima[x], line_mean)
                means[x] += line_mean * np.float32(1 / len(lines))
