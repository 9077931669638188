"""The CUDA driver, NVRTC and the kernel cache, as every backend uses them."""
