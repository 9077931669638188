"""Measuring a live serving engine without the plugin and with it: as a server under load, or step by step."""
