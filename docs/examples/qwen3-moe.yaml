# Qwen3-MoE for a trainer with tensor and expert parallelism, fused q/k/v and grouped experts.
# Choose a --tp that divides the number of key/value heads.
format: 1
grid: [ep, tp]
file: ep{ep:02}/tp{tp:02}.safetensors
params: # with no default, these come from the model's config
  vocab_size:
  num_attention_heads:
  num_key_value_heads:

rules:
  - match: "{model.embed_tokens,lm_head}.weight"
    split: {axis: 0, pad: 8, size: vocab_size}

  - match: ["*norm.weight", "*.mlp.gate.weight"]
    replicate: true

  # Each rank holds its query heads, then its key heads, then its value heads.
  - fuse: ["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight"]
    chunks: [num_attention_heads, num_key_value_heads, num_key_value_heads]
    split: {axis: 0}
    as: "*.qkv.weight"
  - match: "*.o_proj.weight"
    split: {axis: 1}

  # `as` has no expert's number, so a rank's experts are stacked: [experts/ep, hidden, 2*width/tp].
  - fuse: ["*.experts.{expert}.gate_proj.weight", "*.experts.{expert}.up_proj.weight"]
    split: {axis: 0}
    transpose: true
    as: "*.experts.w13"
  - match: "*.experts.{expert}.down_proj.weight"
    split: {axis: 1}
    transpose: true
    as: "*.experts.w2"

modules:
  - kind: embedding
    words: model.embed_tokens
  - kind: mlp
    column: ["*.experts.{expert}.gate_proj", "*.experts.{expert}.up_proj"]
    row: "*.experts.{expert}.down_proj"
    activation: swiglu
