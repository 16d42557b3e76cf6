"""The recognizers, which compute class scores for pixels and superpixels. `recognizer.py` has their interface.

- `textonboost.py` is the paper's recognizer: boosted decision stumps (`stumps.py`) on texture-layout filters
  (`texture_layout.py`) and word histograms (`histograms.py`). `jointboost.py` and `stump_search.py` train it.
- `network.py` is an ensemble of multilayer perceptrons on the inputs from `network_inputs.py`. `optimizer.py` trains
  it, on samples from `augmentation.py`.
"""
