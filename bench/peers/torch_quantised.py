"""Decodes or encodes compressed-tensors' INT4, or merges the adapter in ./adapter, a shard at a time, on all cores."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
GROUP = 32
SHIFTS = 4 * torch.arange(8, dtype=torch.int32)


def encode(name: str, weight: torch.Tensor) -> Tensors:
    if not name.endswith("_proj.weight"):
        return {name: weight}
    groups = weight.unflatten(1, (-1, GROUP))
    scale = groups.abs().amax(-1, keepdim=True) / 7.5
    codes = (groups / scale).round().clamp(-8, 7).add(8).int().view(len(weight), -1, 8)
    packed = (codes << SHIFTS).sum(-1, dtype=torch.int32)
    return {name + "_packed": packed, name + "_scale": scale[..., 0], name + "_shape": torch.tensor(weight.shape)}


def decoder(source: Path) -> Callable[[str, torch.Tensor], Tensors]:
    # A matrix's parts may lie in two shards.
    scales = {n: t for path in source.glob("*.safetensors") for n, t in load_file(path).items() if n.endswith("_scale")}

    def decode(name: str, stored: torch.Tensor) -> Tensors:
        if not name.endswith("_packed"):
            return {} if name.endswith(("_scale", "_shape")) else {name: stored}
        name = name.removesuffix("_packed")
        codes = ((stored[..., None] >> SHIFTS & 15) - 8).view(len(stored), -1, GROUP)
        return {name: (codes.bfloat16() * scales[name + "_scale"][..., None]).flatten(1)}

    return decode


def merger(adapter: Path) -> Callable[[str, torch.Tensor], Tensors]:
    factors = load_file(adapter / "adapter_model.safetensors")
    config = json.loads((adapter / "adapter_config.json").read_text())
    rank = config["r"]

    def merge(name: str, weight: torch.Tensor) -> Tensors:
        match = re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
        if not match:
            return {name: weight}
        module, expert, kind = "base_model.model." + match[1], int(match[2]), match[3]
        module += "" if kind == "down" else ".base_layer"
        a, b = factors[module + ".lora_A.weight"], factors[module + ".lora_B.weight"]
        rows = b[len(weight) :] if kind == "up" else b[: len(weight)]
        delta = rows[:, expert :: len(a) // rank] @ a[expert * rank : (expert + 1) * rank]
        return {name: weight + (delta * (config["lora_alpha"] / rank)).bfloat16()}

    return merge


def main() -> None:
    job, source, destination = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    convert = decoder(source) if job == "decode" else merger(Path("adapter")) if job == "merge" else encode
    destination.mkdir()
    for path in sorted(source.glob("*.safetensors")):
        shard: Tensors = {}
        for name, tensor in load_file(path).items():
            shard |= convert(name, tensor)
        save_file(shard, destination / path.name)


if __name__ == "__main__":
    main()
