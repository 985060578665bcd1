// The product that verification uses: activations as hi + lo.
#include "gemm_tensor.cuh"

KERNEL __launch_bounds__(128, 2) gemmHiLo(GEMM_PARAMS) { TensorGemm<64, 2, 3>{GEMM_ARGS}.run(); }
