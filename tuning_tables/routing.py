from .families.moe import MAX_EXPERTS, MAX_TOP_K, Routing  # noqa: F401 (OLD NAMES)
