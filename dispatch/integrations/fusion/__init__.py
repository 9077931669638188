"""Fusing an engine's norms, activations and quantisation with each other and with the GEMMs beside them."""
