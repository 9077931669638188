"""What the backends `vllm_moe` and `sglang_moe` share. Each runs the installed engine's own kernel for experts."""
