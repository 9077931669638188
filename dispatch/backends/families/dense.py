"""Dense calls. They have no `family_args`, and their launches take only the operands of `Launch`."""

from .base import FamilyCalls

CALLS = FamilyCalls()
