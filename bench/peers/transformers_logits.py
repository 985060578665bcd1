"""Compares two checkpoints the usual way: loads both in transformers and takes one cosine of their logits."""

import sys

import torch
from transformers import AutoModelForCausalLM


def main() -> None:
    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    models = [AutoModelForCausalLM.from_pretrained(p, dtype=torch.bfloat16, device_map=device) for p in sys.argv[1:]]
    ids = torch.randint(models[0].config.vocab_size, (1, 512), device=device)
    a, b = (model(ids).logits.float().flatten() for model in models)
    cosine = torch.cosine_similarity(a, b, dim=0).item()
    if not cosine > 0.99:
        sys.exit(f"the logits differ: cosine {cosine}")


if __name__ == "__main__":
    main()
