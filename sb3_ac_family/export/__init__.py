"""The greedy policy as one graph, for ONNX Runtime and for `torch.export`."""
