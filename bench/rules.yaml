# Qwen3-MoE with its own tensor names, split by rows and columns, and its experts dealt out.
format: 1
grid: [ep, tp]
file: ep{ep}-tp{tp}.safetensors

rules:
  - match: ["*norm.weight", "*.mlp.gate.weight"]
    replicate: true
  - match: ["{model.embed_tokens,lm_head}.weight", "*.{q,k,v}_proj.weight"]
    split: {axis: 0}
  - match: "*.o_proj.weight"
    split: {axis: 1}
  - fuse: ["*.experts.{expert}.gate_proj.weight", "*.experts.{expert}.up_proj.weight"]
    split: {axis: 0}
    as: "*.experts.w13"
  - match: "*.experts.{expert}.down_proj.weight"
    split: {axis: 1}
    as: "*.experts.w2"
