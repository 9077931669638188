"""Plugins for serving engines. Nothing outside this package imports an engine."""
