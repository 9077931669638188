"""Patches a Hugging Face model with one line, and generates text.

python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct [--quantize fp8]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dispatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", default="The fastest way to multiply two matrices is")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--quantize", choices=["fp8", "fp8_fast", "fp8_block", "mxfp8", "mxfp4"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(options.device)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(options.device)
    before = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)

    print(dispatch.patch(model, quantize=options.quantize))

    after = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
    print(tokenizer.decode(after[0], skip_special_tokens=True))
    print(f"The same tokens as before patching: {torch.equal(before, after)}")
    stats = dispatch.stats()
    print(f"{stats.hits} hits and {stats.misses} misses")


if __name__ == "__main__":
    main()
