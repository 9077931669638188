"""The small kernels between two products. They are not tuned, so they have no config and no rows."""
