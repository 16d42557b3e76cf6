import numpy as np
from pycocotools import mask as coco_mask

from segcrf.datasets.regions import decode_coco_rle, draw_regions, encode_bitmap, fill_polygons


def draw_bitmap(region, shape):
    return draw_regions([region], shape, smallest_on_top=False).indices


def test_compressed_rle_and_bitmap_regions_match_their_pixels():
    for density in (0, 0.01, 0.5, 1):
        bitmap = np.random.default_rng(0).random((70, 90)) < density
        counts = coco_mask.encode(np.asfortranarray(bitmap))["counts"].decode()
        np.testing.assert_array_equal(draw_bitmap(decode_coco_rle("a", counts, (70, 90)), (70, 90)), bitmap)
        np.testing.assert_array_equal(
            draw_bitmap(encode_bitmap("a", bitmap, (9, 8), -2, -3), (9, 8)), bitmap[2:11, 3:11]
        )


def test_overlapping_polygons_match_pycocotools():
    polygons = np.random.default_rng(0).uniform(-10, 60, (4, 5, 2))
    expected = coco_mask.merge(coco_mask.frPyObjects(polygons.reshape(4, -1).tolist(), 40, 50))
    region = fill_polygons("a", list(polygons), (40, 50))
    assert region.area == coco_mask.area(expected)
    assert coco_mask.encode(np.asfortranarray(draw_bitmap(region, (40, 50)))) == expected
