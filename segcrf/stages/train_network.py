"""`train-boost` for the network: choose its inputs, train each member, and adapt it to the class priors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from segcrf.config import NetworkConfig
from segcrf.recognition.batches import BATCH_SIZE, TrainingSamples
from segcrf.recognition.input_selection import InputLevel, list_channel_levels, select_channels
from segcrf.recognition.network import Network
from segcrf.recognition.optimizer import (
    STEPS_PER_EPOCH,
    AdamState,
    Schedule,
    build_network,
    create_warm_state,
    train_epochs,
)
from segcrf.recognition.priors import compute_prior_offsets
from segcrf.runtime.parallel import map_in_parallel
from segcrf.stages.checkpoints import load_error_curve, train_with_checkpoints
from segcrf.stages.codebook import plan_codebooks
from segcrf.stages.network_samples import DrawnSamples, draw_samples
from segcrf.stages.run import TrainingPlan
from segcrf.stages.stored_features import plan_tile_features
from segcrf.stages.task import Task, cache_plan
from segcrf.store.trees import Tree

VERSION = 2
_WARM_STEP_FRACTION = 0.5
_MAX_PASS_COUNT = 12
"""Training stops early once each sample has been drawn about this many times."""


def plan_tasks(plan: TrainingPlan) -> list[Task]:
    return [_plan_network(plan)]


def load_recognizer(plan: TrainingPlan) -> Network:
    return _plan_network(plan).open_artifact().read_value(Network.from_tree, "recogniser")


@cache_plan
def load_members(plan: TrainingPlan) -> list[Network]:
    """Return the members, each of which has not seen its part of `TrainingPlan.held_out_items`.

    A member that misses a stroke can outvote the others there, so with blocks the stored members see every label. Those
    that hold blocks out are then trained here, for scoring and for fitting the CRF.
    """
    network = load_recognizer(plan)
    member_indices = range(plan.run.config.ensemble_size)
    if plan.holds_out_blocks:
        drawn = draw_samples(plan, _get_network_config(plan))
        samples = replace(drawn.samples, enabled_channels=network.enabled_channels)
        schedule = _get_schedule(plan, samples)

        def train_member(index: int) -> Network:
            sample_indices = np.flatnonzero(~drawn.is_held_out[index])
            *_, state = train_epochs(samples, sample_indices, schedule, (plan.run.config.seed, index))
            return build_network(samples, schedule.hidden_width, state)

        network = _combine_members(plan, list(map_in_parallel(train_member, member_indices, plan.run.jobs)), drawn)
    return list(map(network.get_member, member_indices))


def load_error_curves(plan: TrainingPlan) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the steps (E,) and training errors (E,) at the end of each epoch."""
    return {"network": load_error_curve(_plan_network(plan), STEPS_PER_EPOCH, _get_network_config(plan).steps)}


def _get_network_config(plan: TrainingPlan) -> NetworkConfig:
    assert plan.run.config.network is not None
    return plan.run.config.network


@cache_plan
def _plan_network(plan: TrainingPlan) -> Task:
    config, items = plan.run.config, plan.training_items
    network_config = _get_network_config(plan)
    member_indices = range(network_config.members)
    checkpoint_paths = [plan.directory.get_artifact_path("boost", f"member{n}.checkpoint") for n in member_indices]

    def compute_tree() -> Tree:
        drawn = draw_samples(plan, network_config)
        samples = drawn.samples
        schedule = _get_schedule(plan, samples)
        start = None if plan.run.warm_start is None else cast(Network, plan.run.warm_start.recognizer)
        if start is not None:
            samples = replace(samples, enabled_channels=start.enabled_channels)
            schedule = schedule._replace(step_count=math.ceil(_WARM_STEP_FRACTION * schedule.step_count))
        elif plan.holds_out_blocks and config.backbone is None:
            samples = replace(samples, enabled_channels=_select_channels(plan, drawn))

        def train_member(member_index: int) -> tuple[Network, np.ndarray]:
            sample_indices = np.flatnonzero(~drawn.is_held_out[member_index] | plan.holds_out_blocks)
            seed = config.seed, member_index
            initial = None if start is None else create_warm_state(samples, start.get_member(member_index), seed)
            state = train_with_checkpoints(
                checkpoint_paths[member_index],
                task.fingerprint,
                AdamState.from_tree,
                lambda checkpoint: train_epochs(samples, sample_indices, schedule, seed, checkpoint or initial),
                f"member {member_index}",
                schedule.step_count,
                STEPS_PER_EPOCH,
            )
            return build_network(samples, network_config.width, state), state.errors

        members, errors = zip(*map_in_parallel(train_member, member_indices, plan.run.jobs), strict=True)
        network = _combine_members(plan, members, drawn)
        return {"recogniser": network.to_tree(), "errors": np.mean(errors, axis=0)}

    class_count = len(plan.class_pixel_counts)
    inputs = (
        VERSION,
        network_config,
        config.seed,
        config.features.mirror,
        plan.held_out_indices,
        plan.label_digests,
        class_count,
    )
    dependencies = [plan_codebooks(plan), *plan_tile_features(plan, items)]
    path = plan.directory.get_artifact_path("boost", "network")
    task = Task(
        "boost",
        path,
        inputs,
        dependencies,
        compute_tree,
        checkpoint_paths=checkpoint_paths,
        earlier_inputs=(1, *inputs[1:]),
    )
    return task


def _get_schedule(plan: TrainingPlan, samples: TrainingSamples) -> Schedule:
    config = _get_network_config(plan)
    useful_step_count = max(3 * STEPS_PER_EPOCH, _MAX_PASS_COUNT * len(samples.labels) // BATCH_SIZE)
    return Schedule(config.width, min(config.steps, useful_step_count), config.learning_rate)


def _combine_members(plan: TrainingPlan, members: Sequence[Network], drawn: DrawnSamples) -> Network:
    """Return the ensemble. With sparse labels, it is adapted to the class priors of the whole images."""
    network = Network.concatenate_members(members)
    if not plan.has_sparse_labels:
        return network
    sample_counts = np.bincount(drawn.samples.labels, minlength=drawn.samples.class_count)
    return network.add_score_offsets(
        compute_prior_offsets(network.compute_sample_scores(drawn.uniform_inputs), sample_counts)
    )


def _select_channels(plan: TrainingPlan, drawn: DrawnSamples) -> np.ndarray:
    """Return the channels, bool (D,), that cross-validation chooses."""
    config = plan.run.config
    levels = list_channel_levels(config, max(plan.run.preprocessor.band_counts), drawn.samples.channel_counts)
    max_level = InputLevel.POSITION if _get_network_config(plan).location else InputLevel.DEPTH
    return select_channels(drawn.samples, drawn.is_held_out, levels, max_level, plan.class_pixel_counts, config.seed)
