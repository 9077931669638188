# TEMPORARY
# ruff: noqa

