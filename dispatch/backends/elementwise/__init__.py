"""The elementwise kernel between two GEMMs: norm, activation and quantising. It is not tuned, so it has no rows."""
