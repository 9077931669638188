"""What the `vllm_moe` and `sglang_moe` backends share. Each tunes the installed engine's own Triton MoE kernel."""
