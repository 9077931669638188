"""A made-up GPU, for testing the search's logic: times follow the estimate, bent by effects that it does not know."""

import hashlib
import os
import time

import dispatch
from dispatch.backends import get_backend
from tests.builders import H100
from tuner.measure import Environment, Measurer, Outcome, Status
from tuning_tables import TorchConfig
from tuning_tables.devices import KNOWN_PEAKS
from tuning_tables.rivals import raced_rivals

ENVIRONMENT = Environment("h100-sxm", H100, "Synthetic", {"driver": "1", "sm90": "a", "triton": "3"})


def usual_torch_us(problem):
    return 4 + 1.4 * KNOWN_PEAKS["h100-sxm"].floor_us(problem)


def true_us(problem, config):
    (candidate,) = get_backend(config.backend).assess([config], problem, H100)
    noise = hashlib.sha256(repr(config).encode()).digest()[0] / 255
    return candidate.estimate_us * (1 + 0.04 * abs(candidate.axes.get("stages", 5) - 5) + 0.01 * noise)


class SyntheticMeasurer(Measurer):
    def __init__(self, torch_us=usual_torch_us, status=lambda problem, config: Status.OK, environment=ENVIRONMENT):
        self.environment, self.torch_us, self.status = environment, torch_us, status
        self.raced, self.vllm_us = [], None

    def race(self, problem, configs, rounds, announce=None):
        self.raced += [(problem, config, rounds) for config in configs]
        names = raced_rivals("vllm", problem.weight, problem.m)
        rivals_us = self.vllm_us and dict.fromkeys(names, self.vllm_us(problem))
        return [self._outcome(problem, config, rounds)._replace(rivals_us=rivals_us) for config in configs]

    def _outcome(self, problem, config, rounds):
        baseline = self.torch_us(problem)
        if isinstance(config, TorchConfig):
            return Outcome(config, Status.OK, baseline, baseline, 0.002, 0.0017, rounds)
        if (status := self.status(problem, config)) is not Status.OK:
            return Outcome(config, status, message="planted")
        return Outcome(config, Status.OK, true_us(problem, config), baseline, 0.004, 0.0017, rounds)


class FragileRacer(SyntheticMeasurer):
    """Stands in for the racer inside a real measuring process. A config's pipeline depth says how it fails."""

    DIES, HANGS, SPOILS, DIES_IN_COMPANY = 3, 5, 6, 7

    def __init__(self, index, limits):
        super().__init__()

    def race(self, problem, configs, rounds, announce):
        depths = [config.num_pipeline_stages for config in configs]
        for at, depth in enumerate(depths):
            announce(at)
            if depth == self.DIES:
                os._exit(11)
            if depth == self.HANGS:
                time.sleep(600)
            if depth == self.SPOILS:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
        announce(None)
        if self.DIES_IN_COMPANY in depths:
            os._exit(11)
        return super().race(problem, configs, rounds)


class SlowEngineRacer(FragileRacer):
    """Like the real one, it runs the engine's kernel when it first meets a problem. Here that is slow, or fatal."""

    SECONDS, FATAL_M = 4, 13

    def __init__(self, index, limits):
        super().__init__(index, limits)
        self.met = set()

    def race(self, problem, configs, rounds, announce):
        if problem.m == self.FATAL_M:
            os._exit(11)
        if problem not in self.met:
            self.met.add(problem)
            time.sleep(self.SECONDS)
        return super().race(problem, configs, rounds, announce)


class LookingRacer(FragileRacer):
    """Each outcome's message names the table that a dispatched call of the problem would use in this process."""

    def race(self, problem, configs, rounds, announce):
        table = dispatch.lookup(problem.m, problem.n, problem.k, problem.op, "h100").table or ""
        return [self._outcome(problem, config, rounds)._replace(message=table) for config in configs]


def no_gpu(index, limits):
    raise RuntimeError("the GPU has fallen off the bus")
