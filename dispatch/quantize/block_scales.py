# TEMPORARY
# ruff: noqa
from ..formats.fp8.scales import spread_groups
