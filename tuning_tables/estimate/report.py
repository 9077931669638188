"""The fields of an estimate, as `tuner estimate --json` and the server give them."""

from typing import Literal

from pydantic import BaseModel, Field

from ..ops import Op

Status = Literal["hit", "slower", "untuned", "not served"]


class Timing(BaseModel):
    """The time of one call of a layer, at one size of step."""

    m: int = Field(description="The tokens in the step.")
    status: Status = Field(description="With `slower`, our best row lost to the engine's kernel, which stays in use.")
    measured: bool = Field(description="Whether both times come from a race on this device at this M.")
    rival_us: float
    ours_us: float
    table: str | None = None
    fused: bool = Field(False, description="Whether the times are from fusion's rows, which include the small kernels.")
    forecast: bool = Field(False, description="Whether the layer is untuned, and `ours_us` is its time after tuning.")

    @property
    def source(self) -> str:
        """Where the times come from, in one word."""
        return "measured" if self.measured else "forecast" if self.forecast else "estimated"


class LayerEstimate(BaseModel):
    """The layers of a model that have one shape and op, with their times at each size of step."""

    label: str
    op: Op
    n: int
    k: int
    dims: dict[str, int] = Field(
        {}, description="Further dimensions, such as experts and top_k, or a LoRA op's loras and lora_rank."
    )
    calls: int = Field(description="The first rank's calls in each step. All of a layer's experts are one call.")
    timings: list[Timing]
    format: str | None = Field(None, description="The weight's number format, where no op has it. `op` is then bf16.")


class Step(BaseModel):
    """The total time of one step's GEMMs. Only `step_us` and `gain` take in attention and communication."""

    m: int
    phase: Literal["decode", "prefill"]
    calls: int
    hits: int
    rival_us: float = Field(description="The engine's time. It includes `saved_small_kernels_us`.")
    ours_us: float
    saved_us: float = Field(description="`rival_us` less `ours_us`, and the sum of the three parts that follow.")
    saved_measured_us: float
    saved_estimated_us: float
    saved_small_kernels_us: float = Field(description="What fusion saves between the GEMMs. It is always estimated.")
    measured_share: float = Field(description="The share of `rival_us` that comes from races.")
    saved_forecast_us: float = Field(0, description="The part of `saved_estimated_us` that is in untuned layers.")
    step_us: float | None = Field(None, description="The forecast time of a whole decode step in the stock engine.")
    gain: float | None = Field(None, description="The forecast tokens a second over the stock engine's, such as 1.1.")

    def whole_microseconds(self) -> tuple[int, ...]:
        """Return the engine's time, ours, the saving and its four parts, rounded so that they still add up.

        The parts are those that are measured, estimated for tuned layers, forecast, and in the small kernels.
        """
        estimated = self.saved_estimated_us - self.saved_forecast_us
        exact = self.saved_measured_us, estimated, self.saved_forecast_us, self.saved_small_kernels_us
        parts = [round(each) for each in exact]
        return round(self.ours_us) + sum(parts), round(self.ours_us), sum(parts), *parts


class Estimate(BaseModel):
    """What the tables would save on one rank of a model."""

    summary: str = Field(description="The forecast gain, in one sentence.")
    model: str
    engine: str
    device: str
    layers: list[LayerEstimate]
    steps: list[Step]
    skipped: dict[str, int] = Field(description="Layers that are in no sum, by cause.")
    notes: list[str]
    command: str | None = Field(description="The command that tunes the untuned layers.")
    context: int = Field(description="The tokens that each request of a decode step is taken to have in the KV cache.")
    untuned_buckets: int = Field(description="The standard buckets of M that lack rows, over all weights and all M.")
    tuning_seconds: float | None = Field(description="The forecast time to tune them. Null with no forecast.")
