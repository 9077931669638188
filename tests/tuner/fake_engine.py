"""An engine with made-up times, for the logic of the comparison. Its model's folder may ask for a fault."""

import os

from tuner.engines.base import Sampled


class start:
    version, busy = "0.0", 0

    def __init__(self, setup):
        self.plugin, self.fault = os.environ["DISPATCH_ENABLE"] == "1", setup.folder.name
        print("starting", flush=True)
        if self.plugin and self.fault == "full":
            raise RuntimeError("CUDA out of memory")

    def generate(self, prompts, tokens):
        first = 100 * (self.plugin and self.fault == "wrong")
        return [[Sampled(first, {first: -1.0, first + 1: -1.1})] * tokens for _ in prompts]

    def begin_decode(self, prompts):
        self.batch = len(prompts)

    def time_decode(self):
        return self.batch * (0.004 if self.plugin else 0.005)

    def end_decode(self):
        del self.batch

    def time_prefill(self, prompts):
        self.busy += 0.008 if self.plugin else 0.012
        return len(prompts[0]) * 1e-5

    def start_profile(self):
        self.busy = 0

    def end_profile(self):
        return 0 if self.fault == "unprofiled" else self.busy

    def reports(self):
        return [{"hits": 30, "misses": 10, "expert_layers_hit": self.fault.startswith("experts")}]

    def expert_outputs(self, ms):
        wrong = {"experts-zero": 0.0, "experts-nan": float("nan")}.get(self.fault, 1.05)
        return [[wrong if self.plugin and m == 16 else 1.0] * 4 for m in ms]
