"""Builds the kernels that vLLM's plugin can use, with only the runtime installed: warm_cache.py DEVICE [TABLE ...]."""

import sys

import dispatch

if __name__ == "__main__":
    dispatch.configure(rival="vllm")
    warmed = dispatch.warmup(device=sys.argv[1], tables=sys.argv[2:])
    print(f"{warmed.kernels} kernels for {warmed.device}, {warmed.compiled} of them new")
    sys.exit("\n".join(warmed.failures) or None)
