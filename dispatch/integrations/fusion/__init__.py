"""Fusing an engine's norms, activations and quantization with each other and with the GEMMs beside them."""
