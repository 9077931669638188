"""The elementwise kernels between two GEMMs. They are not tuned, so they have no config and no rows."""
