"""The table server. It installs as `gemm_dispatch_server`, and imports no torch."""

from .app import create_app
from .settings import Settings

__all__ = ["Settings", "create_app"]
