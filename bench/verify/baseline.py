"""Compare two checkpoints the usual way: load both in transformers and take one cosine of their logits.

Usage: baseline.py A B DEVICE TOKENS. Prints the seconds that it took after its imports.
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM


def main() -> None:
    *paths, device, tokens = sys.argv[1:]
    torch.set_grad_enabled(False)
    start = time.perf_counter()
    models = [AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16, device_map=device) for path in paths]
    ids = torch.randint(models[0].config.vocab_size, (1, int(tokens)), device=device)
    a, b = (model(ids).logits.float().flatten() for model in models)
    cosine = torch.cosine_similarity(a, b, dim=0).item()
    if not cosine > 0.99:
        sys.exit(f"the logits differ: cosine {cosine}")
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
