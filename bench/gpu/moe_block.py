"""Times transformers' MoE block at Qwen3-30B-A3B shapes, in the way that BenchmarkMoEBlock times ours."""

import statistics
import time

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

HIDDEN = 2048
CALLS = 200
BATCHES = 5


def make_block() -> torch.nn.Module:
    config = Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("cuda"):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for weight in block.parameters():
        weight.normal_(std=0.02)
    return block


def milliseconds_per_call(block: torch.nn.Module, x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        block(x)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / CALLS


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    block = make_block()
    for tokens in (512, 4096):
        x = torch.randn(1, tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
        block(x)
        print(tokens, statistics.median(milliseconds_per_call(block, x) for _ in range(BATCHES)))


if __name__ == "__main__":
    main()
