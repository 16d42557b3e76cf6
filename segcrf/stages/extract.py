"""Stage 1, `extract`: a sample of each training image's descriptors and, with a backbone, every image's embedding.

Dense descriptors are never stored: those of MSRC-21 would take 15 GB.
"""

import math

import numpy as np

from segcrf.datasets.dataset import Item
from segcrf.features.codebook import sample_descriptors
from segcrf.imaging.feature_maps import FeatureMap
from segcrf.model.steps import compute_embedding
from segcrf.runtime.seeds import create_rng
from segcrf.stages.run import Run
from segcrf.stages.task import ImageTask, Task, cache_plan
from segcrf.store.trees import Tree

VERSION = 1


@cache_plan
def plan_descriptors(run: Run, item: Item) -> Task:
    features = run.config.features
    # A power of two, so that adding an image seldom changes the other images' samples.
    sample_count = 2 ** max(0, math.ceil(math.log2(features.samples / len(run.final_plan.splits["train"]))))

    def compute_tree() -> Tree:
        rng = create_rng(run.config.seed, "descriptors", item.image.digest)
        count_per_tile = math.ceil(sample_count / len(run.preprocessor.list_tiles(item.image.shape)))
        samples: dict[str, list[np.ndarray]] = {name: [] for name in features.names}
        for tile_image in run.iterate_tile_images(item):
            for name in features.names:
                samples[name].append(sample_descriptors(name, tile_image, count_per_tile, rng))
        return {name: np.concatenate(parts) for name, parts in samples.items()}

    inputs = VERSION, run.get_image_fingerprint_inputs(item), features.names, sample_count, run.config.seed
    return ImageTask("descriptors", run.directory.get_artifact_path("descriptors", item.name), inputs, [], compute_tree)


@cache_plan
def _plan_embedding(run: Run, item: Item) -> Task:
    def compute_tree() -> Tree:
        embedding = compute_embedding(run.preprocessor.resize_image(item.pair.image.read().pixels), run.config)
        assert embedding is not None
        return {"values": embedding.values, "step": np.array(embedding.step)}

    backbone = run.config.backbone
    assert backbone is not None
    quantization = ["int8"] if backbone.precision == "int8" else []  # float32 keeps the fingerprints of format 1
    inputs = VERSION, run.get_image_fingerprint_inputs(item), backbone.digest, backbone.scale, *quantization
    return ImageTask("embedding", run.directory.get_artifact_path("embeddings", item.name), inputs, [], compute_tree)


def plan_embeddings(run: Run, items: list[Item]) -> list[Task]:
    return [] if run.config.backbone is None else [_plan_embedding(run, item) for item in items]


def load_embedding(run: Run, item: Item) -> FeatureMap | None:
    if run.config.backbone is None:
        return None
    artifact = _plan_embedding(run, item).open_artifact()
    return artifact.read_value(lambda tree: FeatureMap(tree["values"], tuple(tree["step"].tolist())))


def list_tasks(run: Run) -> list[Task]:
    descriptor_tasks = [plan_descriptors(run, item) for item in run.final_plan.splits["train"]]
    return descriptor_tasks + plan_embeddings(run, run.dataset.items)
