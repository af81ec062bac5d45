"""The fusion as an ONNX graph, recorded from the program that the runtime executes."""
