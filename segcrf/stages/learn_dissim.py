"""Stage 5, `learn-dissim`: the codeword dissimilarity matrices of Eq. 4."""

import numpy as np

from segcrf.crf.coherency import compute_dissimilarity, count_cooccurrences
from segcrf.datasets.dataset import Item
from segcrf.runtime.parallel import map_in_parallel
from segcrf.stages.run import Run, TrainingPlan
from segcrf.stages.stored_features import StoredTileFeatures, plan_words_and_superpixels
from segcrf.stages.task import Task, cache_plan
from segcrf.store.trees import Tree

VERSION = 2


@cache_plan
def plan_dissimilarity(plan: TrainingPlan) -> Task:
    run, items = plan.run, plan.splits["train"]
    word_count = run.config.features.words

    def count_in_image(item: Item) -> np.ndarray:
        """Return the sum of Eq. 4 over one image's superpixels, float64 (2, F, V, V)."""
        stored = StoredTileFeatures(plan, item)
        counts = np.zeros((2, run.config.word_map_count, word_count, word_count))
        for tile_index, labels in enumerate(run.iterate_tile_labels(item)):
            words = stored.read_words(tile_index)[0]
            levels = stored.read_regions(tile_index)
            counts += sum(count_cooccurrences(words, word_count, level, labels) for level in levels)
        return counts

    def compute_tree() -> Tree:
        if run.warm_start is not None:
            return {"matrices": run.warm_start.dissimilarity}
        counts = sum(map_in_parallel(count_in_image, items, run.jobs, "learn-dissim"), np.zeros(()))
        return {"matrices": compute_dissimilarity(counts)}

    inputs = VERSION, [item.labels.digest for item in items]
    dependencies = plan_words_and_superpixels(plan, items)
    return Task(
        "dissimilarity",
        plan.directory.get_artifact_path("dissimilarity"),
        inputs,
        dependencies,
        compute_tree,
        earlier_inputs=(1, *inputs[1:]),
    )


def list_tasks(run: Run) -> list[Task]:
    return [plan_dissimilarity(plan) for plan in run.all_plans]
