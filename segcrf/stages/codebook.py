"""Stage 2, `codebook`: cluster the sampled descriptors into visual words, then map every image to them."""

from operator import itemgetter

import numpy as np

from segcrf.datasets.dataset import Item
from segcrf.features.codebook import Codebook, learn_codebook
from segcrf.recognition.tile_features import compute_view_words, count_views
from segcrf.runtime.parallel import map_in_parallel
from segcrf.runtime.seeds import create_rng
from segcrf.stages.extract import plan_descriptors
from segcrf.stages.run import Run, TrainingPlan
from segcrf.stages.task import ImageTask, Task, cache_plan
from segcrf.store.trees import Tree, TreeItems

VERSION = 1


@cache_plan
def plan_codebooks(plan: TrainingPlan) -> Task:
    features = plan.run.config.features
    descriptor_tasks = [plan_descriptors(plan.run, item) for item in plan.splits["train"]]

    def compute_tree() -> Tree:
        samples = [
            task.open_artifact().read_value(lambda tree: {name: tree[name] for name in features.names})
            for task in descriptor_tasks
        ]

        def learn_feature_codebook(name: str) -> Tree:
            rng = create_rng(plan.run.config.seed, "codebook", name)
            descriptors = rng.permutation(np.concatenate(list(map(itemgetter(name), samples))))
            return learn_codebook(name, descriptors[: features.samples], features.words, rng).to_tree()

        trees = map_in_parallel(learn_feature_codebook, features.names, plan.run.jobs)
        return dict(zip(features.names, trees, strict=True))

    inputs = VERSION, features.words, features.samples
    return Task("codebook", plan.directory.get_artifact_path("codebook"), inputs, descriptor_tasks, compute_tree)


def load_codebooks(plan: TrainingPlan) -> dict[str, Codebook]:
    names = plan.run.config.features.names
    return plan_codebooks(plan).load_cached(lambda tree: {name: Codebook.from_tree(tree[name]) for name in names})


@cache_plan
def plan_words(plan: TrainingPlan, item: Item) -> Task:
    """The artifact's dataset n holds the word maps of tile n."""
    run = plan.run

    def compute_tree() -> TreeItems:
        codebooks = load_codebooks(plan)
        tiles = enumerate(run.iterate_tile_images(item))
        return ((str(index), compute_view_words(tile_image, run.config, codebooks)) for index, tile_image in tiles)

    inputs = VERSION, run.get_image_fingerprint_inputs(item), count_views(run.config), run.config.features.octaves
    path = plan.directory.get_artifact_path("words", item.name)
    return ImageTask("words", path, inputs, [plan_codebooks(plan)], compute_tree)


def list_fit_tasks(run: Run) -> list[Task]:
    return [plan_codebooks(plan) for plan in run.all_plans]


def list_assign_tasks(run: Run) -> list[Task]:
    return [plan_words(plan, item) for plan in run.all_plans for item in plan.items]
