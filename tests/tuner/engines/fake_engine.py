"""An engine with made-up times and scores, for the logic of step timing. Its flags may ask for a fault."""

import os
import random


class Model:
    """Its log-probabilities follow from the tokens, with noise that stands for rounding."""

    def __init__(self, fault):
        self.plugin, self.fault = os.environ["DISPATCH_ENABLE"] == "1", fault
        self.filled, self.flipped, self.scale = False, False, 2 if self.plugin and fault == "wrong" else 1

    def score(self, prompts, tokens, number=0):
        assert self.filled
        chance = random.Random(f"{self.plugin} {self.flipped} {prompts}")
        requests = (prompt[1:] + [7] * tokens for prompt in prompts)
        return [[(token, -self.scale * (1 + token % 5) + chance.gauss(0, 0.01)) for token in each] for each in requests]

    def on_workers(self, task, *arguments):
        self.filled |= task == "fill_randomly"
        self.flipped ^= task == "flip_last_embedding_bits"
        self.scale *= arguments[0] if task == "scale_output_projections" else 1
        layers = 9 * (self.plugin and self.fault != "no-plugin")
        report = {"hits": 30, "misses": 10, "layers": layers, "layers_hit": layers, "expert_layers": 0}
        return [{"report": report | {"reasons": {}, "weights": []}, "reserved_bytes": 1 << 30}.get(task)]


class start(Model):
    version, busy = "0.0", 0

    def __init__(self, setup):
        super().__init__("".join(setup.flags))
        print("starting", flush=True)
        if self.plugin and self.fault == "full":
            raise RuntimeError("CUDA out of memory")
        self.on_workers("fill_randomly")

    def warm_up(self, prompts):
        self.warm = True

    def begin_decode(self, prompts):
        assert self.warm
        self.batch = len(prompts)

    def time_decode(self):
        if self.batch > 1 and self.fault == "dies":
            os._exit(1)
        return self.batch * (0.004 if self.plugin else 0.005)

    def end_decode(self):
        del self.batch

    def time_prefill(self, prompts):
        self.busy += 0.008 if self.plugin else 0.012
        return len(prompts[0]) * 1e-5

    def on_workers(self, task, *arguments):
        self.busy *= task != "start_profile"
        if task == "end_profile":
            return [0 if self.fault == "unprofiled" else self.busy]
        return super().on_workers(task, *arguments)
