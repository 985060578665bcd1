# The embedding of Graphcore's BLOOM: tp splits the vocabulary and tp2 the hidden size.
# The file's name has no rank in it, so the replicas are stacked along a new first axis.
format: 1
grid: [tp, tp2]
file: embedding.safetensors
params:
  vocab_size: # no default: padding hides it, so merging takes it from --set or the config

rules:
  # BLOOM is published both with and without the prefix.
  - match: [transformer.word_embeddings.weight, word_embeddings.weight]
    split:
      - {axis: 0, over: tp, pad: 16, size: vocab_size, offset: offset}
      - {axis: 1, over: tp2}
    cut: {axis: 1}
    as: [weight_1, weight_2]

  - match:
      - "transformer.word_embeddings_layernorm.{weight,bias}"
      - "word_embeddings_layernorm.{weight,bias}"
    split: {axis: 0, over: tp2}
    as: "post_embedding_norm.{weight,bias}"

otherwise: carry

modules:
  - kind: embedding-2d
    words: "*word_embeddings"
    norm: "*word_embeddings_layernorm"
