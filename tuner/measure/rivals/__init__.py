"""Other libraries' kernels, which race beside torch. A row displaces an engine's kernel only if it beat it."""
