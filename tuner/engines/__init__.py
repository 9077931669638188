"""Timing a live serving engine with the plugin off and on. Each engine has a module of its name with a `start`."""
