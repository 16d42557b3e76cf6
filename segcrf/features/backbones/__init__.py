"""The ways to obtain a backbone as an ONNX graph, and the code that runs one. `features/backbone.py` chooses a way."""
