// Transposing, gathering, decoding and comparing weights that were uploaded as they are stored.
// The Go package region says what is computed. blockIdx.y picks a task from a list.
#include "common.cuh"

enum Codes { PLAIN, BYTES, NIBBLES };
enum Result { DOUBT, GAP, NORM };

// These are laid out as their namesakes in regions.go. Steps are in bytes, and an absent part has no data.
struct Part {
  const unsigned char* data;
  i64 rowStep, colStep;
  int dtype, sizeLog;
};

struct Grid {
  float least, step, top, reach, floor;
};

struct Operand {
  Part first, scales, global, zeros, sizes;
  int codes, cast, roundedScale, divide, transposed;
  int row, col;                // where it begins in its matrix
  int tileRows, tileCols;      // that share a scale
  int skippedRows, skippedCols;  // of the first such tile
  Grid grid;
  float nibbles[16];
};

struct Task {
  Operand want, got;
  void* target;  // where want is unpacked, or the row of results
  int rows, cols;
};

static_assert(sizeof(Task) == 592, "a test holds the Go type to the same size");

INLINE float notANumber() { return __uint_as_float(0x7fc00000); }
INLINE bool finiteBits(float v) { return (__float_as_uint(v) & 0x7f800000) != 0x7f800000; }

INLINE u16 toHalf(float v) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(v));
  return bits;
}

INLINE float roundedToBF16(float v) {
  u32 bits = __float_as_uint(v);
  return v != v ? notANumber() : __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// fromE4M3 reads the code as a half with a smaller exponent, which serves subnormals too.
INLINE float fromE4M3(u32 code) {
  return (code & 0x7f) == 0x7f ? notANumber() : fromHalf((code & 0x80) << 8 | (code & 0x7f) << 7) * 256;
}

INLINE const unsigned char* cell(const Part& p, int row, int col) { return p.data + row * p.rowStep + col * p.colStep; }

INLINE float number(const Part& p, int row, int col) {
  const unsigned char* at = cell(p, row, col);
  if (p.dtype == BF16) return fromBF16(*reinterpret_cast<const u16*>(at));
  if (p.dtype == F32) return *reinterpret_cast<const float*>(at);
  if (p.dtype == F16) return fromHalf(*reinterpret_cast<const u16*>(at));
  if (p.dtype == E4M3) return fromE4M3(*at);
  if (p.dtype == E5M2) return fromHalf(*at << 8);
  return *at == 0xff ? notANumber() : __uint_as_float(*at ? u32(*at) << 23 : 1u << 22);  // a power of two
}

INLINE u32 word(const Part& p, int row, int col) { return *reinterpret_cast<const u32*>(cell(p, row, col)); }

INLINE float withGlobal(const Operand& o, float scale) {
  if (!o.global.data) return scale;
  float global = number(o.global, 0, 0);
  return o.divide ? __fdiv_rn(scale, global) : __fmul_rn(scale, global);
}

INLINE float scaleOf(const Operand& o, int row, int group) {
  return withGlobal(o, number(o.scales, u32(o.skippedRows + row) / u32(o.tileRows), group));
}

INLINE float decoded(const Operand& o, int row, int col) {
  int group = u32(o.skippedCols + col) / u32(o.tileCols);
  float code;
  if (o.codes == BYTES) {
    code = fromE4M3(*cell(o.first, row, col));
  } else {
    int byte = col >> 1;
    code = o.nibbles[cell(o.first, row, byte >> o.first.sizeLog)[byte & ((1 << o.first.sizeLog) - 1)] >> (col & 1) * 4 & 15];
  }
  if (o.zeros.data) {
    int within = (o.row & 7) + row;
    code -= o.nibbles[word(o.zeros, within >> 3, group) >> (within & 7) * 4 & 15];
  }
  float scale = scaleOf(o, row, group);
  return roundedToBF16(__fmul_rn(code, o.roundedScale ? roundedToBF16(scale) : scale));
}

INLINE float value(const Operand& o, int row, int col) {
  float v = o.codes == PLAIN ? number(o.first, row, col) : decoded(o, row, col);
  return o.cast == BF16 ? roundedToBF16(v) : o.cast == F16 ? fromHalf(toHalf(v)) : v;
}

// overrunsSizes reports whether there are codes beyond the matrix's stated shape.
INLINE bool overrunsSizes(const Operand& o, const Task& t) {
  return o.sizes.data && (u32(o.row + t.rows) > word(o.sizes, 0, 0) || u32(o.col + t.cols) > word(o.sizes, 0, 1));
}

// ownTask copies the block's task to shared memory.
INLINE const Task& ownTask(const Task* tasks) {
  __shared__ Task task;
  FOR_LANES(i, sizeof(Task) / 4) reinterpret_cast<u32*>(&task)[i] = reinterpret_cast<const u32*>(tasks + blockIdx.y)[i];
  __syncthreads();
  return task;
}

constexpr int THREADS = 256, SIDE = 64, EACH = SIDE * SIDE / THREADS;

// A Tile passes through shared memory, so that each operand is read along the axis on which it is stored.
struct Tile {
  int top, left, rows, cols;

  INLINE Tile(const Task& t, int index) {
    int across = (t.cols + SIDE - 1) / SIDE;
    top = index / across * SIDE, left = index % across * SIDE;
    rows = min(SIDE, t.rows - top), cols = min(SIDE, t.cols - left);
  }

  // each deals the tile's elements to the threads, with neighbours side by side.
  template <class F> INLINE void each(bool transposed, F visit) const {
    int inner = threadIdx.x % SIDE;
    ROLLED for (int outer = threadIdx.x / SIDE; outer < SIDE; outer += THREADS / SIDE) {
      int r = transposed ? inner : outer, c = transposed ? outer : inner;
      if (r < rows && c < cols) visit(r, c);
    }
  }

  INLINE void load(float (&values)[SIDE][SIDE + 1], const Operand& o) const {
    if (o.codes != PLAIN || o.cast || o.first.dtype != BF16 || rows < SIDE || cols < SIDE) {
      each(o.transposed, [&](int r, int c) { values[r][c] = value(o, top + r, left + c); });
      return;
    }
    // The usual case keeps all its loads in flight at once.
    int inner = threadIdx.x % SIDE, outer = threadIdx.x / SIDE, r = o.transposed ? inner : outer, c = o.transposed ? outer : inner;
    const unsigned char* from = cell(o.first, top + r, left + c);
    i64 step = THREADS / SIDE * (o.transposed ? o.first.colStep : o.first.rowStep);
    int pitch = THREADS / SIDE * (o.transposed ? 1 : SIDE + 1);
    u16 bits[EACH];
    for (int i = 0; i < EACH; i++) bits[i] = __ldg(reinterpret_cast<const u16*>(from + i * step));
    for (int i = 0; i < EACH; i++) (&values[r][c])[i * pitch] = __uint_as_float(u32(bits[i]) << 16);
  }
};

#define FOR_TILES(index, t) \
  ROLLED for (int index = blockIdx.x; index < ((t.rows + SIDE - 1) / SIDE) * ((t.cols + SIDE - 1) / SIDE); index += gridDim.x)

// The target's rows are pitch elements apart.
KERNEL __launch_bounds__(THREADS) unpack(const Task* tasks, i64 dtype, i64 pitch) {
  __shared__ float values[SIDE][SIDE + 1];
  const Task& t = ownTask(tasks);
  bool overruns = overrunsSizes(t.want, t);
  FOR_TILES(index, t) {
    Tile tile(t, index);
    tile.load(values, t.want);
    __syncthreads();
    tile.each(false, [&](int r, int c) {
      i64 i = (tile.top + r) * pitch + tile.left + c;
      float v = overruns ? notANumber() : values[r][c];
      if (dtype == F32) static_cast<float*>(t.target)[i] = v;
      else static_cast<u16*>(t.target)[i] = dtype == F16 ? toHalf(v) : __float_as_uint(v) >> 16;
    });
    __syncthreads();
  }
}

KERNEL __launch_bounds__(THREADS) equal(const Task* tasks) {
  __shared__ float values[2][SIDE][SIDE + 1];
  const Task& t = ownTask(tasks);
  bool doubt = overrunsSizes(t.want, t) || overrunsSizes(t.got, t);
  FOR_TILES(index, t) {
    Tile tile(t, index);
    ROLLED for (int side = 0; side < 2; side++) tile.load(values[side], side ? t.got : t.want);
    __syncthreads();
    tile.each(false, [&](int r, int c) {
      doubt |= __float_as_uint(values[0][r][c]) != __float_as_uint(values[1][r][c]) || !finiteBits(values[0][r][c]);
    });
    __syncthreads();
  }
  if (doubt) static_cast<float*>(t.target)[DOUBT] = 1;
}

// allowance is that of schemes.Grid, less a little so that no rounding here can excuse what the host would not.
INLINE float allowance(const Grid& g, float magnitude) {
  constexpr float SLACK = 4.f / 256;
  float bounded = fminf(magnitude, g.reach * (1 + SLACK));
  float step = fmaxf(g.least, __uint_as_float(__float_as_uint(fminf(bounded, g.top)) & 0x7f800000) * g.step);
  return (fmaxf(step / 2, bounded - g.top) + bounded * SLACK) * (1 - 1e-5f);
}

// A warp takes a row, one scale's run at a time.
KERNEL __launch_bounds__(THREADS) roundsTo(const Task* tasks) {
  const Task& t = ownTask(tasks);
  const Operand& got = t.got;
  bool doubt = overrunsSizes(t.want, t) || overrunsSizes(got, t);
  float gaps = 0, norm = 0, floor = fmaxf(withGlobal(got, got.grid.floor), 1.f / 65536);
  int lane = threadIdx.x % WARP;
  ROLLED for (int row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP; row < t.rows; row += gridDim.x * (THREADS / WARP)) {
    ROLLED for (int start = 0, group = 0, end; start < t.cols; start = end, group++) {
      end = min(t.cols, (group + 1) * got.tileCols - got.skippedCols);
      float scale = fabsf(scaleOf(got, row, group)), largest = 0;
      if (got.tileRows == 1) {
        ROLLED for (int col = start + lane; col < end; col += WARP) largest = fmaxf(largest, fabsf(value(t.want, row, col)));
        scale = fminf(scale, fmaxf(2.5f * warpMax(largest) / got.grid.top, floor));
      }
      ROLLED for (int col = start + lane; col < end; col += WARP) {
        float want = value(t.want, row, col), gap = fabsf(want - value(got, row, col));
        doubt |= gap != 0 && !(finiteBits(gap) && gap <= scale * allowance(got.grid, fabsf(want) / scale));
        gaps += gap * gap, norm += want * want;
      }
    }
  }
  float* result = static_cast<float*>(t.target);
  if (doubt) result[DOUBT] = 1;
  gaps = warpSum(gaps), norm = warpSum(norm);
  if (lane == 0 && gaps + norm > 0) atomicAdd(result + GAP, gaps), atomicAdd(result + NORM, norm);
}
