from .families.lora import MAX_LORAS, MAX_RANK, MAX_SLICES, Adapters  # noqa: F401 (OLD NAMES)
