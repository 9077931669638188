"""Checking whether a tensor's dtype, layout and torch's current modes allow one of our kernels."""
