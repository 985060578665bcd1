"""Converts Qwen3-MoE from Hugging Face to Megatron's ranks as directly as PyTorch allows.

It builds no model. Each rank is a process that reads only its own slices and saves them, and as many run at once as
there are cores. The tensors are those of `moeckpt convert --to megatron`; the training arguments are left out.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

VOCAB_MULTIPLE = 128


@dataclass
class Place:
    index: int
    count: int

    def share(self, size: int) -> range:
        return range(size * self.index // self.count, size * (self.index + 1) // self.count)


class Rank:
    def __init__(self, source: Path, tp: Place, pp: Place, ep: Place) -> None:
        self.tp, self.pp, self.ep = tp, pp, ep
        self.config = json.loads((source / "config.json").read_text())
        files = [safe_open(path, "pt") for path in source.glob("*.safetensors")]
        self.files = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)

    def whole(self, name: str) -> torch.Tensor:
        return self.files[name].get_tensor(name)

    def split(self, name: str, axis: int, multiple: int = 1) -> torch.Tensor:
        """Reads this rank's part of a matrix whose axis is padded to a multiple on each rank."""
        stored = self.files[name].get_slice(name)
        size = stored.get_shape()[axis]
        length = math.ceil(size / (multiple * self.tp.count)) * multiple
        part = slice(min(self.tp.index * length, size), min((self.tp.index + 1) * length, size))
        matrix = stored[part] if axis == 0 else stored[:, part]
        missing = length - matrix.shape[axis]
        return torch.nn.functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix.contiguous()

    def layer(self, index: int) -> dict[str, torch.Tensor]:
        at = f"model.layers.{index}."
        hidden, groups = self.config["hidden_size"], self.config["num_key_value_heads"] // self.tp.count
        qkv = [self.split(f"{at}self_attn.{x}_proj.weight", 0).view(groups, -1, hidden) for x in "qkv"]
        tensors = {
            "self_attention.linear_qkv.layer_norm_weight": self.whole(at + "input_layernorm.weight"),
            "self_attention.linear_qkv.weight": torch.cat(qkv, 1).view(-1, hidden),
            "self_attention.q_layernorm.weight": self.whole(at + "self_attn.q_norm.weight"),
            "self_attention.k_layernorm.weight": self.whole(at + "self_attn.k_norm.weight"),
            "self_attention.linear_proj.weight": self.split(at + "self_attn.o_proj.weight", 1),
            "pre_mlp_layernorm.weight": self.whole(at + "post_attention_layernorm.weight"),
            "mlp.router.weight": self.whole(at + "mlp.gate.weight"),
        }
        for local, expert in enumerate(self.ep.share(self.config["num_experts"])):
            gate, up, down = (f"{at}mlp.experts.{expert}.{x}_proj.weight" for x in ("gate", "up", "down"))
            tensors[f"mlp.experts.linear_fc1.weight{local}"] = torch.cat([self.split(gate, 0), self.split(up, 0)])
            tensors[f"mlp.experts.linear_fc2.weight{local}"] = self.split(down, 1)
        return tensors

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        if self.pp.index == 0:
            tensors["embedding.word_embeddings.weight"] = self.split("model.embed_tokens.weight", 0, VOCAB_MULTIPLE)
        for local, layer in enumerate(self.pp.share(self.config["num_hidden_layers"])):
            tensors |= {f"decoder.layers.{local}.{name}": value for name, value in self.layer(layer).items()}
        if self.pp.index == self.pp.count - 1:
            tensors["decoder.final_layernorm.weight"] = self.whole("model.norm.weight")
            tensors["output_layer.weight"] = self.split("lm_head.weight", 0, VOCAB_MULTIPLE)
        return tensors


def write_rank(source: Path, destination: Path, tp: Place, pp: Place, ep: Place) -> None:
    torch.set_num_threads(1)
    directory = destination / "release" / f"mp_rank_{tp.index:02}_{pp.index:03}_{ep.index:03}"
    directory.mkdir(parents=True)
    torch.save({"model": Rank(source, tp, pp, ep).tensors()}, directory / "model_optim_rng.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    for axis in ("--tp", "--pp", "--ep"):
        parser.add_argument(axis, type=int, required=True)
    args = parser.parse_args()
    axes = [[Place(i, count) for i in range(count)] for count in (args.tp, args.pp, args.ep)]
    ranks = [(args.source, args.destination, *places) for places in itertools.product(*axes)]
    # Forked workers do not import torch again.
    processes = min(len(ranks), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as pool:
        pool.starmap(write_rank, ranks, chunksize=1)
    (args.destination / "latest_checkpointed_iteration.txt").write_text("release")


if __name__ == "__main__":
    main()
