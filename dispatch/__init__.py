"""Tuned matrix products for PyTorch."""
