// The router, the movement of tokens to their experts and back, and an indexer's choice of keys.
#include "common.cuh"

// A key orders candidates as one integer: by score, NaN highest, then by lowest index.
// No key is 0, which therefore means "none".
INLINE u64 keyOf(float score, int index) {
  u32 bits = __float_as_uint(score == 0 ? 0 : score);
  u32 rank = score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return u64(rank) << 32 | ~u32(index);
}

INLINE int indexOf(u64 key) { return key ? ~u32(key) : 0; }

// nextBest returns the highest of n keys that comes after `last`, or the highest of all if `first`.
template <class Keys> INLINE u64 nextBest(Keys keys, int n, bool first, u64 last) {
  u64 best = 0;
  FOR_LANES(i, n) {
    u64 key = keys(i);
    if (first || key < last) best = max(best, key);
  }
  return warpMax(best);
}

// Softmax holds what turns one of n logits into its share.
struct Softmax {
  float top, sum;

  template <class Logits> INLINE Softmax(Logits logits, int n) : top(-INFINITY), sum(0) {
    FOR_LANES(i, n) top = fmaxf(top, logits(i));
    top = warpMax(top);
    FOR_LANES(i, n) sum += expf(logits(i) - top);
    sum = warpSum(sum);
  }

  INLINE float operator()(float logit) const { return expf(logit - top) / sum; }
};

// rankGroups fills keys with each group's, and returns the lowest that may be chosen from.
INLINE u64 rankGroups(u64* keys, const float* scores, int groups, int size, int topGroups) {
  FOR_LANES(g, groups) {
    u64 best = 0, second = 0;
    ROLLED for (int e = g * size; e < (g + 1) * size; e++) {
      u64 key = keyOf(scores[e], e);
      second = max(second, min(best, key));
      best = max(best, key);
    }
    keys[g] = keyOf(scores[indexOf(best)] + (second ? scores[indexOf(second)] : 0), g);
  }
  __syncwarp();
  u64 last = 0;
  ROLLED for (int i = 0; i < topGroups; i++) last = nextBest([&](int g) { return keys[g]; }, groups, i == 0, last);
  return last;
}

INLINE void choose(float* chosen, int k, const float* scores, int experts, int groups, int topGroups) {
  extern __shared__ u64 groupKeys[];
  int size = groups > 1 ? experts / groups : 0;
  u64 cut = size ? rankGroups(groupKeys, scores, groups, size, topGroups) : 0;
  auto keys = [&](int e) { return size && groupKeys[min(e / size, groups - 1)] < cut ? 0 : keyOf(scores[e], e); };
  u64 last = 0;
  ROLLED for (int i = 0; i < k; i++) {
    last = nextBest(keys, experts, i == 0, last);
    if (threadIdx.x == 0) chosen[i] = indexOf(last);
  }
}

// One warp routes one token.
KERNEL route(float* scores, i64 scoresStride, float* chosen, i64 chosenStride, float* weights, i64 weightsStride,
             const float* logits, i64 logitsStride, const float* bias, i64, i64 experts, i64 k, i64 useSigmoid,
             i64 sqrtSoftplus, i64 chooseFirst, i64 groups, i64 topGroups, i64 renormalise, i64 given, float scale) {
  scores += blockIdx.x * scoresStride;
  chosen += blockIdx.x * chosenStride;
  weights += blockIdx.x * weightsStride;
  logits += blockIdx.x * logitsStride;

  Softmax softmax([&](int e) { return logits[e]; }, experts);
  auto score = [&](float logit) {
    if (sqrtSoftplus) return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
    return useSigmoid ? sigmoid(logit) : softmax(logit);
  };
  FOR_LANES(e, experts) scores[e] = (chooseFirst ? logits[e] : score(logits[e])) + (bias ? bias[e] : 0);
  __syncwarp();
  if (!given) choose(chosen, k, scores, experts, groups, topGroups);
  __syncwarp();

  auto chosenLogit = [&](int i) { return logits[toIndex(chosen[i], experts)]; };
  if (chooseFirst) softmax = Softmax(chosenLogit, k);
  float sum = 0;
  FOR_LANES(i, k) sum += weights[i] = score(chosenLogit(i));
  sum = renormalise ? warpSum(sum) + 1e-20f : 1;
  FOR_LANES(i, k) weights[i] = weights[i] / sum * scale;
}

// One block places one expert's pairs, and each thread those of one run of tokens. No atomics are
// needed, so the order is the same on every run.
KERNEL sortPairs(float* rows, i64 rowsStride, float* offsets, i64, const float* chosen, i64 chosenStride,
                 i64 tokens, i64 k, i64 experts) {
  __shared__ int lowerOfWarp[WARP], ownOfWarp[WARP];
  int expert = blockIdx.x, lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  int run = (int(tokens) + blockDim.x - 1) / blockDim.x, begin = threadIdx.x * run, end = min(begin + run, int(tokens));

  int lower = 0, own = 0;
  ROLLED for (int t = begin; t < end; t++) {
#pragma unroll 4
    for (int i = 0; i < k; i++) {
      int e = toIndex(chosen[t * chosenStride + i], experts);
      lower += e < expert;
      own += e == expert;
    }
  }
  lower = warpSum(lower);
  int ownSoFar = warpPrefix(own);
  if (lane == WARP - 1) {
    lowerOfWarp[warp] = lower;
    ownOfWarp[warp] = ownSoFar;
  }
  __syncthreads();
  int first = warpSum(lane < blockDim.x / WARP ? lowerOfWarp[lane] : 0);
  int row = first + warpSum(lane < warp ? ownOfWarp[lane] : 0) + ownSoFar - own;

  if (threadIdx.x == 0) {
    offsets[expert] = first;
    if (expert == 0) offsets[experts] = tokens * k;
  }
  ROLLED for (int t = begin; t < end && own; t++) {
    ROLLED for (int i = 0; i < k; i++) {
      if (toIndex(chosen[t * chosenStride + i], experts) == expert) rows[t * rowsStride + i] = row++;
    }
  }
}

// One block copies one token to its k rows.
KERNEL gather(float* dst, i64 dstStride, const float* x, i64 xStride, const float* rows, i64 rowsStride,
              const float* scale, i64 scaleStride, i64 cols, i64 k, i64 sortedRows) {
  FOR_QUADS(j, cols) {
    Quad q = Quad::load(x + blockIdx.x * xStride + j, cols - j);
    ROLLED for (int i = 0; i < k; i++) {
      int row = toIndex(rows[blockIdx.x * rowsStride + i], sortedRows);
      q.times(scale ? scale[blockIdx.x * scaleStride + i] : 1).store(dst + row * dstStride + j, cols - j);
    }
  }
}

// One block sums one token's k rows.
KERNEL scatter(float* dst, i64 dstStride, const float* y, i64 yStride, const float* rows, i64 rowsStride,
               const float* scale, i64 scaleStride, i64 cols, i64 k, i64 sortedRows) {
  dst += blockIdx.x * dstStride;
  FOR_QUADS(j, cols) {
    Quad sum = Quad::load(dst + j, cols - j);
    ROLLED for (int i = 0; i < k; i++) {
      int row = toIndex(rows[blockIdx.x * rowsStride + i], sortedRows);
      sum.add(Quad::load(y + row * yStride + j, cols - j), scale ? scale[blockIdx.x * scaleStride + i] : 1);
    }
    sum.store(dst + j, cols - j);
  }
}

// One warp takes one row. k is in the thousands, so it finds the k-th highest bit by bit, and then lists those that reach it.
KERNEL bestKeys(float* dst, i64 dstStride, const float* scores, i64 scoresStride, i64 k, i64 cols, i64 length,
                i64 pool) {
  dst += blockIdx.x * dstStride;
  scores += blockIdx.x * scoresStride;
  int n = min((blockIdx.x % length + 1) / pool, cols);
  u64 cut = 0;
  ROLLED for (u64 bit = n > k ? 1ull << 63 : 0; bit; bit >>= 1) {
    int reach = 0;
    FOR_LANES(j, n) reach += keyOf(scores[j], j) >= (cut | bit);
    if (warpSum(reach) >= k) cut |= bit;
  }
  int listed = 0;
  ROLLED for (int first = 0; first < n; first += WARP) {
    int j = first + threadIdx.x;
    bool chosen = j < n && keyOf(scores[j], j) >= cut;
    u32 all = __ballot_sync(ALL_LANES, chosen);
    if (chosen) dst[listed + __popc(all & ((1u << threadIdx.x) - 1))] = j;
    listed += __popc(all);
  }
  FOR_LANES(place, k - listed) dst[listed + place] = -1;
}
