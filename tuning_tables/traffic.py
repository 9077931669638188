"""The Prometheus counters that hosts and the server both export."""

METRICS = {
    "hits": ("gemm_dispatch_hits", "Calls that a row served, with each replay of a CUDA graph."),
    "misses": ("gemm_dispatch_misses", "Calls that no row served, with each replay of a CUDA graph."),
    "saved_seconds": ("gemm_dispatch_saved_gpu_seconds", "GPU time that the hits saved, estimated from their races."),
}
"""The name and meaning of each counter, by the name of its count."""
