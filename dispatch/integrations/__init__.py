"""Plugins for serving engines. Nothing outside this package imports an engine."""

from typing import Any

FUSED_ADAPTERS = "product+adapters"
"""The key under which a worker's report counts GEMMs that were fused with their LoRA adapters."""


def remarks(report: dict[str, Any]) -> list[str]:
    """Return log lines about the fused calls, LoRA layers and tuned engine kernels in a worker's report."""
    lines = []
    if fused := report.get("fused"):
        lines.append("fused calls: " + ", ".join(f"{count} {steps}" for steps, count in fused.items()))
    if lora := report.get("lora"):
        counts = "{layers_served} of {layers} LoRA layers have rows (calls: {hits} hit, {misses} missed)"
        lines.append(counts.format_map(lora))
    for command, layers in report.get("untuned_lora", {}).items():
        lines.append(f"{layers} LoRA layers have no row that beat the engine. To tune them: {command}")
    if tuned := report.get("engine_config_hits"):
        lines.append(f"{tuned} of the experts' hits ran the engine's own kernel, with a tuned config")
    return lines
