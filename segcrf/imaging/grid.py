"""The two subsampled grids of an image: the word grid of visual words, and the cell grid of class scores."""

WORD_STRIDE = 2
"""The spacing of the word grid in pixels. Each of its points has one visual word (quantized descriptor) per feature."""

CELL_SIZE = 4
"""The spacing in pixels of the cell grid, on which TextonBoost's pixel recognizer computes class scores."""


def get_grid_shape(image_shape: tuple[int, ...], stride: int) -> tuple[int, int]:
    """Return the row and column count of the grid that covers an image with squares of `stride` pixels."""
    return -(-image_shape[0] // stride), -(-image_shape[1] // stride)


def to_grid_window(window: tuple[slice, ...], stride: int) -> tuple[slice, ...]:
    """Convert a `window` of pixels, whose bounds are multiples of `stride`, to a window of the grid of that stride."""
    return tuple(slice(span.start // stride, span.stop // stride) for span in window)
