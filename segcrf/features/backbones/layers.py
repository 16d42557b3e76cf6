"""Which of a backbone's layers are read."""

LAYER_DEPTH_FRACTIONS = (1, 2 / 3, 1 / 3)
"""The layers that are read, as fractions of the network's depth."""


def select_layers[State](states: list[State]) -> list[State]:
    """Return the entries of `states` at `LAYER_DEPTH_FRACTIONS`. `states` has each layer's input, then the output."""
    return [states[round(fraction * (len(states) - 1))] for fraction in LAYER_DEPTH_FRACTIONS]
