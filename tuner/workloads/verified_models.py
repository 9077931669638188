"""The model types whose shapes the tests compare with the layers that vLLM builds."""

_NAMES = """
    cohere cohere2 deepseek_v32 ernie4_5_moe exaone4 falcon_h1 gemma4_text glm4 glm4_moe glm4_moe_lite glm_moe_dsa
    gpt_oss granite granitemoe granitemoehybrid llama4_text minimax_m2 ministral3 nemotron_h qwen2_5_vl_text
    qwen2_vl_text qwen3_5_moe_text qwen3_5_text qwen3_next qwen3_vl_moe_text qwen3_vl_text
"""
CHECKED_IN_VLLM = frozenset(_NAMES.split())
