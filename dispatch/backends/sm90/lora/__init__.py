"""A product with an adapter for each token: a shrink kernel, and beside it the Hopper kernel with another epilogue."""
