# The tensor-parallel modules of mamba_ssm, with one state dict for each rank.
format: 1
grid: [tp]
file: rank{rank}.pt
params:
  multiple_of: 1

rules:
  # ColumnParallelLinear
  - match: "*fc1.{weight,bias}"
    split: {axis: 0, multiple: multiple_of}
    optional: true

  # RowParallelLinear: the ranks' outputs are summed, so only one of them may add the bias.
  - match: "*fc2.weight"
    split: {axis: 1, multiple: multiple_of}
    optional: true
  - match: "*fc2.bias"
    rank0: tp
    optional: true

  # ParallelEmbeddings
  - match: "*word_embeddings.weight"
    split: {axis: 0}
    optional: true
  - match: "*position_embeddings.weight"
    split: {axis: 1}
    optional: true

# Any other tensor is an error. To give every rank a copy of it instead:
# otherwise: replicate

modules:
  - kind: embedding
    words: "*word_embeddings"
    positions: "*position_embeddings"
    optional: true
  - kind: mlp
    column: "*fc1"
    row: "*fc2"
    activation: silu
    optional: true
