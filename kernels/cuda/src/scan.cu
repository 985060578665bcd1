// The operations of recurrent mixers. The Go interface kernels.Scanner says what each computes.
#include "common.cuh"

// One block takes one row.
KERNEL convolve(float* dst, i64 dstStride, const float* x, i64 xStride, const float* weight, i64 weightStride,
                const float* bias, i64, i64 cols, i64 taps, i64 length) {
  i64 row = blockIdx.x, seen = min(taps, row % length + 1);
  FOR_LANES(c, cols) {
    float sum = bias ? bias[c] : 0;
    ROLLED for (int back = 0; back < seen; back++)
      sum += x[(row - back) * xStride + c] * weight[c * weightStride + taps - 1 - back];
    dst[row * dstStride + c] = sum * sigmoid(sum);
  }
}

INLINE float softplus(float x) { return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x))); }

// The columns of a head's state never meet, so one warp takes one column through one sequence.
// Each lane keeps to its own elements of that column, and needs no barrier.
KERNEL scan(float* dst, i64 dstStride, i64 dstStep, const float* q, i64 qStride, i64 qStep,
            const float* k, i64 kStride, i64 kStep, const float* v, i64 vStride, i64 vStep,
            const float* step, i64 stepStride, const float* beta, i64 betaStride,
            const float* stepBias, i64, const float* logRate, i64, const float* skip, i64,
            i64 headsPerKey, i64 keyWidth, i64 valueWidth, i64 length) {
  extern __shared__ float state[];
  i64 head = blockIdx.y, column = blockIdx.x % valueWidth, first = blockIdx.x / valueWidth * length;
  float rate = expf(logRate[head]);
  FOR_LANES(j, keyWidth) state[j] = 0;
  ROLLED for (i64 row = first; row < first + length; row++) {
    const float* query = q + row * qStride + head / headsPerKey * qStep;
    const float* key = k + row * kStride + head / headsPerKey * kStep;
    float value = v[row * vStride + head * vStep + column];
    float dt = softplus(step[row * stepStride + head] + stepBias[head]);
    float decay = expf(-rate * dt), written = dt * value;
    if (beta) {
      float recalled = 0;
      FOR_LANES(j, keyWidth) recalled += state[j] * key[j];
      written = sigmoid(beta[row * betaStride + head]) * (value - decay * warpSum(recalled));
    }
    float out = 0;
    FOR_LANES(j, keyWidth) {
      state[j] = decay * state[j] + key[j] * written;
      out += state[j] * query[j];
    }
    out = warpSum(out);
    if (threadIdx.x == 0) dst[row * dstStride + head * dstStep + column] = skip ? out + skip[head] * value : out;
  }
}
