"""ONNX graphs as every stage handles them: lazy weights, building, checking, saving and loading."""
