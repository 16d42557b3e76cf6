"""Training of one member of the network ensemble: AdamW on the cross-entropy loss, with dropout and label smoothing.

During training a layer is one float32 matrix (inputs + 1, outputs), whose last row is the bias. In shapes, D is the
number of input channels, and L of classes.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from segcrf.imaging.class_maps import softmax
from segcrf.kernels.jit import compile_kernel
from segcrf.kernels.products import AffineMap
from segcrf.kernels.simd import VECTOR_WIDTH, round_up_to_multiple, sqrt, view_vectors
from segcrf.recognition.batches import BATCH_SIZE, TrainingSamples, draw_dropout_mask, generate_batches
from segcrf.recognition.network import Layer, Network
from segcrf.runtime.seeds import create_rng

STEPS_PER_EPOCH = 100
"""Optimizer steps between the states that training can resume from. An epoch is not a pass over the samples."""

WEIGHT_DECAY = 0.5
MAX_WARMUP_STEPS = 50
LABEL_SMOOTHING = 0.1

HIDDEN_DROPOUT = 0.2
"""The dropout probability of hidden units."""

_WARM_START_SHRINKAGE = np.float32(0.3)
_MIN_QUANTIZED_WEIGHT_COUNT = 6000


class Schedule(NamedTuple):
    """The first hidden layer has `hidden_width` units, and the second half as many. `learning_rate` is the peak."""

    hidden_width: int
    step_count: int
    learning_rate: float


@dataclass(frozen=True)
class AdamState:
    """A training checkpoint.

    Attributes:
        state: float32 (3, P). The rows are the P flattened parameters, and Adam's first and second moments.
        errors: float64 (epochs,), the fraction of misclassified training samples in each completed epoch.
    """

    state: np.ndarray
    errors: np.ndarray

    def to_tree(self) -> dict[str, Any]:
        return {"state": self.state, "errors": self.errors}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        return cls(tree["state"], tree["errors"])


def train_epochs(
    samples: TrainingSamples,
    sample_indices: np.ndarray,
    schedule: Schedule,
    seed: tuple[int, int],
    checkpoint: AdamState | None = None,
) -> Iterator[AdamState]:
    """Train one member, and yield its state after each epoch.

    Args:
        samples: The training set of the whole ensemble.
        sample_indices: Integer (n,), the rows of `samples` that this member trains on.
        schedule: Its `step_count` includes the steps in `checkpoint`.
        seed: The run's seed and the member's index.
        checkpoint: A yielded state to resume from. The result equals that of uninterrupted training.
    """
    step_count = schedule.step_count
    layer_shapes = _get_layer_shapes(samples, schedule.hidden_width)
    if checkpoint is None:
        state = _initialize_state(layer_shapes, seed)
        error_rates = np.empty(0)
    else:
        state = checkpoint.state.copy()
        error_rates = checkpoint.errors
    flat_gradient = np.zeros(state.shape[1], np.float32)
    layers = _view_layers(state[0], layer_shapes)
    gradients = _view_layers(flat_gradient, layer_shapes)
    hidden_shapes = [(BATCH_SIZE, unit_count) for _, unit_count in layer_shapes[:-1]]

    for first_step in range(STEPS_PER_EPOCH * len(error_rates), step_count, STEPS_PER_EPOCH):
        rng = create_rng(*seed, "epoch", first_step)
        batches = generate_batches(samples, sample_indices, rng)
        batch_error_rates = []
        for step in range(first_step, min(first_step + STEPS_PER_EPOCH, step_count)):
            channels, inputs, labels = next(batches)
            dropout_masks = [draw_dropout_mask(rng, shape, HIDDEN_DROPOUT) for shape in hidden_shapes]
            rows = np.append(channels, len(layers[0]) - 1)  # of the first layer: these channels' weights, and the bias
            first_layer = layers[0].take(rows, axis=0)
            first_gradient = np.empty_like(first_layer)
            scores = compute_gradients(
                [first_layer, *layers[1:]], inputs, labels, dropout_masks, [first_gradient, *gradients[1:]]
            )
            gradients[0].fill(0)
            gradients[0][rows] = first_gradient
            batch_error_rates.append(np.mean(scores.argmax(axis=1) != labels))
            _apply_adamw_step(state, flat_gradient, _compute_learning_rate(step, schedule))
        error_rates = np.append(error_rates, np.mean(batch_error_rates))
        yield AdamState(state.copy(), error_rates)


def build_network(samples: TrainingSamples, hidden_width: int, checkpoint: AdamState) -> Network:
    """Return the trained member as a network that reads raw uint8 inputs: its first layer includes standardization."""
    layers = _view_layers(checkpoint.state[0].copy(), _get_layer_shapes(samples, hidden_width))
    mean, scale = samples.standardization
    first_layer = layers[0]
    first_layer[:-1] *= scale[:, None]
    first_layer[-1] -= mean @ first_layer[:-1]
    return Network(*(Layer(layer[None, :-1], layer[None, -1:]) for layer in layers))


def convert_to_state(samples: TrainingSamples, member: Network) -> AdamState:
    """Invert `build_network`: return a state at step 0, from which training continues with the weights of `member`."""
    layers = [np.vstack([layer.weights[0], layer.bias[0]]) for layer in (member.first, member.second, member.third)]
    mean, scale = samples.standardization
    layers[0][-1] += mean @ layers[0][:-1]
    layers[0][:-1] /= np.where(scale > 0, scale, 1)[:, None]
    parameters = np.concatenate([layer.ravel() for layer in layers])
    state = np.zeros((3, round_up_to_multiple(len(parameters), VECTOR_WIDTH)), np.float32)
    state[0, : len(parameters)] = parameters
    return AdamState(state, np.empty(0))


def create_warm_state(samples: TrainingSamples, member: Network, seed: tuple[int, int]) -> AdamState:
    """Return a start between `member` and random weights, as in Ash and Adams (2020).

    A trained network has too few free units left to learn a stroke that contradicts it.
    """
    trained = convert_to_state(samples, member)
    random_state = _initialize_state(_get_layer_shapes(samples, member.first.bias.size), seed)
    return AdamState(_WARM_START_SHRINKAGE * trained.state + random_state, trained.errors)


def compute_gradients(
    layers: Sequence[np.ndarray],
    inputs: np.ndarray,
    labels: np.ndarray,
    dropout_masks: Sequence[np.ndarray],
    gradients: Sequence[np.ndarray],
) -> np.ndarray:
    """Backpropagate the mean loss of a batch of B samples into `gradients`, and return the scores, float32 (B, L).

    Args:
        layers: float32 (inputs + 1, outputs) for each layer.
        inputs: float32 (B, D), standardized.
        labels: Integer (B,).
        dropout_masks: float32 (B, outputs) for each hidden layer, which multiplies its activations.
        gradients: The output arrays, with the shapes of `layers`.
    """
    multiply = _multiply_quantized if layers[0].size >= _MIN_QUANTIZED_WEIGHT_COUNT else _multiply_floats
    activations = [inputs]
    activation_derivatives = []  # of ReLU and dropout together
    for layer, dropout_mask in zip(layers[:-1], dropout_masks, strict=True):
        preactivations = multiply(activations[-1], layer[:-1], layer[-1])
        activation_derivatives.append((preactivations > 0) * dropout_mask)
        activations.append(preactivations * activation_derivatives[-1])
    scores = activations[-1] @ layers[-1][:-1] + layers[-1][-1]

    # The gradient with respect to the scores is the softmax minus the smoothed one-hot target.
    output_gradient = softmax(scores) - np.float32(LABEL_SMOOTHING / scores.shape[1])
    output_gradient[np.arange(len(labels)), labels] -= 1 - LABEL_SMOOTHING
    output_gradient /= len(labels)
    for layer_index in reversed(range(len(layers))):
        gradients[layer_index][:-1] = multiply(activations[layer_index].T, output_gradient, 0)
        gradients[layer_index][-1] = output_gradient.sum(axis=0)
        if layer_index > 0:
            output_gradient = output_gradient @ layers[layer_index][:-1].T * activation_derivatives[layer_index - 1]
    return scores


def _multiply_quantized(values: np.ndarray, weights: np.ndarray, bias: np.ndarray | float) -> np.ndarray:
    """Return ``values @ weights + bias``, float32 (N, O), for float32 `values` (N, D) and `weights` (D, O)."""
    return AffineMap(weights, bias)(values)


def _multiply_floats(values: np.ndarray, weights: np.ndarray, bias: np.ndarray | float) -> np.ndarray:
    """Like `_multiply_quantized`, but without the set-up that a small product does not repay."""
    return values @ weights + bias


def _get_layer_shapes(samples: TrainingSamples, hidden_width: int) -> list[tuple[int, int]]:
    """Return (inputs + 1, outputs) for each of the three layers."""
    sizes = [samples.inputs.shape[1], hidden_width, hidden_width // 2, samples.class_count]
    return [(input_count + 1, output_count) for input_count, output_count in itertools.pairwise(sizes)]


def _view_layers(parameters: np.ndarray, layer_shapes: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    """Return consecutive views of `parameters`, float32 (P,), with the `layer_shapes`. Padding at the end is unused."""
    layers = []
    start = 0
    for row_count, column_count in layer_shapes:
        stop = start + row_count * column_count
        layers.append(parameters[start:stop].reshape(row_count, column_count))
        start = stop
    return layers


def _initialize_state(layer_shapes: Sequence[tuple[int, int]], seed: tuple[int, int]) -> np.ndarray:
    """Return an `AdamState.state`, float32 (3, P), with random weights. P is padded to a multiple of `VECTOR_WIDTH`."""
    parameter_count = sum(row_count * column_count for row_count, column_count in layer_shapes)
    state = np.zeros((3, round_up_to_multiple(parameter_count, VECTOR_WIDTH)), np.float32)
    for layer_index, layer in enumerate(_view_layers(state[0], layer_shapes)):
        rng = create_rng(*seed, "layer", layer_index)
        layer[:-1] = rng.normal(0, (2 * len(layer)) ** -0.5, layer[:-1].shape)
    return state


def _compute_learning_rate(step: int, schedule: Schedule) -> np.float32:
    """Return the learning rate, with a linear warmup and a linear decay to 0 at the last step."""
    warmup_steps = min(MAX_WARMUP_STEPS, schedule.step_count / 6)
    return np.float32(schedule.learning_rate * min((step + 1) / warmup_steps, 1) * (1 - step / schedule.step_count))


@compile_kernel
def _apply_adamw_step(state: np.ndarray, gradient: np.ndarray, learning_rate: np.float32) -> None:
    """Update `state`, float32 (3, P), from `gradient`, float32 (P,), with β1 = 0.9 and β2 = 0.99.

    The learning rate's warmup replaces Adam's bias correction. Adding 1e-25 keeps the moments of parameters without a
    gradient from decaying to denormal numbers, which are slow.
    """
    parameters = view_vectors(state[0], VECTOR_WIDTH)
    first_moments = view_vectors(state[1], VECTOR_WIDTH)
    second_moments = view_vectors(state[2], VECTOR_WIDTH)
    gradients = view_vectors(gradient, VECTOR_WIDTH)
    for i in range(len(gradient) // VECTOR_WIDTH):
        first_moments[i] = 0.9 * first_moments[i] + 0.1 * gradients[i] + 1e-25
        second_moments[i] = 0.99 * second_moments[i] + 0.01 * gradients[i] * gradients[i] + 1e-25
        parameters[i] -= learning_rate * (
            first_moments[i] / (sqrt(second_moments[i]) + 1e-8) + WEIGHT_DECAY * parameters[i]
        )
