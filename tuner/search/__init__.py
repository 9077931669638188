"""Finding the best config for one problem, and the best rows for one bucket. It knows only a measurer."""
