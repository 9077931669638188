# TEMPORARY
# ruff: noqa
from .elementwise import empty_results, elementwise as tokenwise
