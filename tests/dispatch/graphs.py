"""CUDA graphs on the CPU, for tests of counting."""

import torch


def install(monkeypatch):
    """Put a class with no GPU behind it in the place of `torch.cuda.CUDAGraph`."""
    capturing = []

    class Graph:
        runs = 0

        def capture_begin(self, pool=None):
            capturing.append(self)

        def capture_end(self):
            capturing.remove(self)

        def replay(self):
            self.runs += 1

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: bool(capturing), raising=False)


def capture(step, replays=0):
    """Capture what `step` calls, as an engine does, and replay it."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=None)
    step()
    graph.capture_end()
    for _ in range(replays):
        graph.replay()
    return graph
