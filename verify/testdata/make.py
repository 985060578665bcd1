"""Have transformers write a gpt_oss whose experts are square, in MXFP4 and in bf16, and record its logits.

Run in this directory. With square experts, only the values show a matrix that lies the wrong way.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

SIZE, EXPERTS, GROUP = 32, 4, 32
PACKED, PLAIN = Path("square-mxfp4"), Path("square-bf16")

torch.manual_seed(1)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "gpt_oss",
    hidden_size=SIZE,
    intermediate_size=SIZE,
    num_local_experts=EXPERTS,
    num_experts_per_tok=2,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=8,
    vocab_size=19,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
for name, parameter in model.named_parameters():
    parameter.normal_(1 if "norm" in name else 0, 0.2)
model.save_pretrained(PACKED)

stored = load_file(PACKED / "model.safetensors")
for name in [name for name in stored if name.endswith("_proj")]:
    groups = (EXPERTS, stored.pop(name).shape[2], SIZE // GROUP)
    stored[name + "_blocks"] = torch.randint(256, (*groups, GROUP // 2), dtype=torch.uint8)
    stored[name + "_scales"] = torch.randint(121, 125, groups, dtype=torch.uint8)
save_file(stored, PACKED / "model.safetensors", {"format": "pt"})
model.config.quantization_config = {"quant_method": "mxfp4"}
model.config.save_pretrained(PACKED)
del model.config.quantization_config

# Without a GPU, transformers decodes MXFP4 as it loads.
model.load_state_dict(AutoModelForCausalLM.from_pretrained(PACKED, dtype=torch.bfloat16).state_dict())
model.save_pretrained(PLAIN)
model = AutoModelForCausalLM.from_pretrained(
    PLAIN, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
)
ids = torch.randint(config.vocab_size, (1, 24))
save_file({"input_ids": ids, "logits": model(ids).logits}, "square.safetensors")
for directory in PACKED, PLAIN:
    (directory / "generation_config.json").unlink()
