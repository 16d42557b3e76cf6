"""The HTML report, as a browser renders it."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from support import MINIMAL_OPTIONS

from segcrf.workflows.report.composites import draw_composite
from segcrf.workflows.synthetic_volumes import write_example_map, write_example_stack

CLASS_NAMES_WITH_MARKUP = [
    "<script>document.title='x'</script>",
    '"><img src=x>',
    "a & b",
    "</style>",
    "{{ 7 * 7 }}",
    "日本",
]
FILE_NAME_WITH_MARKUP = "<b>bold & 'odd\".png"

# The report's content security policy blocks scripts, so a parent page inspects it through an iframe.
INSPECTION_PAGE = """<iframe src="run/report.html" width="1200" height="900" onload="
  const page = this.contentDocument;
  const getTexts = selector => [...page.querySelectorAll(selector)].map(node => node.textContent);
  document.querySelector('pre').textContent = JSON.stringify({
    headings: getTexts('h2'), names: getTexts('h3'), classes: getTexts('#classes tbody th'),
    iou: getTexts('#mean_iou')[0],
    injected: page.querySelectorAll('script, h3 b, link').length, cells: getTexts('#confusion td').length,
    images: [...page.images].map(image => image.src.startsWith('data:') && image.naturalWidth > 0),
    curves: page.querySelectorAll('#curve polyline').length,
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth})
"></iframe><pre></pre>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_report_renders_in_a_browser_and_escapes_names(cli, scenes, default_run, tmp_path):
    (scenes / "classes.txt").write_text("\n".join(CLASS_NAMES_WITH_MARKUP), encoding="utf-8")
    for kind in ("images", "masks"):
        (scenes / f"test/{kind}/scene00.png").rename(scenes / "test" / kind / FILE_NAME_WITH_MARKUP)
    metrics = cli.get_json("run", scenes, tmp_path / "run", "--from", default_run)
    (tmp_path / "inspection.html").write_text(f'<meta charset="utf-8">{INSPECTION_PAGE}')

    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "inspection.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    page = json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1]))

    assert page["classes"] == CLASS_NAMES_WITH_MARKUP
    assert any(name.startswith(f"test/{FILE_NAME_WITH_MARKUP[:-4]} ") for name in page["names"])
    assert (page["injected"], page["cells"], page["curves"], page["overflow"]) == (0, 36, 1, False)
    assert page["iou"] == f"{100 * metrics['mean_iou']:.1f}%"
    assert page["images"] == [True] * (3 * 5 + 3 * 4 + 5)
    assert {"Best images", "Worst images", "Superpixel levels", "Codeword dissimilarity"} <= set(page["headings"])


def test_composite_shows_distinct_continuous_bands_stretched_over_valid_pixels():
    first, second, third = np.random.default_rng(0).uniform(0, 1, (3, 40, 50)).astype(np.float32)
    cloud_mask = 255 * (first > 0.5)
    pixels = np.dstack([90 * first, 100 * first, 50 * second, 20 * third, cloud_mask]).astype(np.float32)
    is_valid = np.indices((40, 50))[0] >= 10
    pixels[~is_valid] = 255
    rgb, bands = draw_composite(pixels, is_valid)
    assert bands == (3, 2, 1)
    np.testing.assert_allclose(rgb[is_valid], 255 * np.dstack([third, second, first])[is_valid], atol=6)


def test_report_of_a_scene_has_a_composite_and_marks_nodata(cli, tmp_path):
    write_example_map(tmp_path / "map")
    labels_option = "--labels", tmp_path / "map/training.geojson"
    cli.run_successfully("run", tmp_path / "map/scene.tif", tmp_path / "run", *labels_option, *MINIMAL_OPTIONS)
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert re.search(r"Bands \d, \d, \d as RGB", page)
    assert "Nodata is a checkerboard" in page
    for caption in ("Truth", "Final", "Uncertainty"):
        encoded = re.search(f'base64,([^"]*)" alt="{caption}"', page)[1]
        assert set(np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))[:15, :15].ravel()) == {215, 255}


def test_report_and_suggestions_of_a_stack_are_by_slice(cli, tmp_path):
    write_example_stack(tmp_path / "stack")
    image_path = tmp_path / "stack/cells.tif"
    labels_option = "--labels", tmp_path / "stack/scribbles.tif"
    cli.run_successfully("run", image_path, tmp_path / "run", *labels_option, *MINIMAL_OPTIONS)
    assert "Best slices" in (tmp_path / "run/report.html").read_text("utf-8")
    suggestions = cli.get_json("suggest", tmp_path / "run", image_path, "--top", 12)
    assert {suggestion["slice"] for suggestion in suggestions} == set(range(12)) - {2, 6, 9}
