"""The search for the best config of one problem, and the best rows of one bucket. It times through a `Measurer`."""
