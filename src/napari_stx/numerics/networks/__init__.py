"""Small convolutional networks: run through ONNX, and trained with torch if that is installed."""
