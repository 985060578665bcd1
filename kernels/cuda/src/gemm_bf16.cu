// Products of plain bf16 activations, to compare like with like against other libraries.
#include "gemm_tensor.cuh"

// For few rows a matrix, where reading the weights is the limit.
KERNEL __launch_bounds__(128, 2) gemmShort(GEMM_PARAMS) { TensorGemm<64, 1, 3>{GEMM_ARGS}.run(); }

// For many, where arithmetic is.
KERNEL __launch_bounds__(128, 2) gemmTall(GEMM_PARAMS) { TensorGemm<128, 1, 3>{GEMM_ARGS}.run(); }
