"""Making FP8 and MX values, and turning them back."""
