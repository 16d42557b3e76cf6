"""Stage 3, `superpixels`: every image's superpixels at every level."""

from collections.abc import Iterator

import numpy as np

from segcrf.datasets.dataset import Item
from segcrf.model.steps import compute_superpixels
from segcrf.stages.run import Run
from segcrf.stages.task import ImageTask, Task, cache_plan

VERSION = 1


@cache_plan
def plan_superpixels(run: Run, item: Item) -> Task:
    """The artifact's dataset n holds the superpixels of tile n."""

    def compute_tree() -> Iterator[tuple[str, np.ndarray]]:
        supplied = run.read_supplied_superpixels(item)
        for tile_index, tile_image in enumerate(run.iterate_tile_images(item)):
            regions = compute_superpixels(tile_image, run.config, supplied.crop_tile(tile_image.tile))
            yield str(tile_index), regions.astype(np.min_scalar_type(regions.max()))

    file = run.supplied.label_maps.get(item.name)
    inputs = VERSION, run.get_image_fingerprint_inputs(item), _serialize_levels(run) if file is None else file.digest
    return ImageTask("superpixels", run.directory.get_artifact_path("superpixels", item.name), inputs, [], compute_tree)


@cache_plan
def _serialize_levels(run: Run) -> str:
    return run.config.superpixels.model_dump_json()


def list_tasks(run: Run) -> list[Task]:
    return [plan_superpixels(run, item) for item in run.dataset.items]
