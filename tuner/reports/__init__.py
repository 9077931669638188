"""Reports on tables and sweeps: summaries, benchmarks, verification and plots."""
