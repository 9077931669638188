"""What is told of tables and sweeps: summaries, benchmarks, checks and plots."""
