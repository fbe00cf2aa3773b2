"""Models that a card describes: ONNX files, Python files and functions. None needs torch."""
