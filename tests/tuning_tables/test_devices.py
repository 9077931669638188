"""The slugs of GPUs."""

import pytest

from tuning_tables import (
    InputError,
    device_slug,
)


@pytest.mark.parametrize(
    ("name", "slug"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("H100", "h100-sxm"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA L40", "l40"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "h100-80gb-hbm3-mig-1g-10gb"),
    ],
)
def test_device_names(name, slug):
    assert device_slug(name) == device_slug(slug) == slug


@pytest.mark.parametrize("name", ["", "../h100", "a/b", "x" * 100])
def test_a_device_name_cannot_be_a_path(name):
    with pytest.raises(InputError):
        device_slug(name)
