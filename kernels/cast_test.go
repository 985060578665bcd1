package kernels

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

var castTargets = []tensor.DType{tensor.BF16, tensor.F16, tensor.F32, tensor.F64}

// checkCasts casts each pattern to each target, in both implementations, against the reference.
// Patterns go one at a time, in a lane among zeros: one NaN would keep a whole batch from the vector code.
func checkCasts(t *testing.T, from tensor.DType, patterns []uint64) {
	const lanes = 16
	all, src := blockOf(from, patterns, len(patterns)), tensor.NewBlock(from, tensor.Shape{lanes})
	for _, to := range castTargets {
		dst, portable := tensor.NewBlock(to, src.Shape), tensor.NewBlock(to, src.Shape)
		for i, bits := range patterns {
			clear(src.Data)
			copy(element(src, i%lanes), element(all, i))
			value := valueOf(from, bits)
			want := nearest(to, value)
			overflows := math.IsInf(want, 0) && !math.IsInf(value, 0)
			err, portableErr := Copy(dst, src), error(nil)
			portably(func() { portableErr = Copy(portable, src) })
			if (err != nil) != overflows || (portableErr != nil) != overflows {
				t.Fatalf("%v %#x (%v) to %v: errors %v and, portably, %v", from, bits, value, to, err, portableErr)
			}
			if got := valueAt(dst, i%lanes); !overflows && (!sameValue(got, want) || !bytes.Equal(dst.Data, portable.Data)) {
				t.Fatalf("%v %#x (%v) to %v: got %v and, portably, %v; want %v",
					from, bits, value, to, got, valueAt(portable, i%lanes), want)
			}
		}
	}
}

func everyPattern(dtype tensor.DType) []uint64 {
	patterns := make([]uint64, 1<<(8*dtype.Size()))
	for i := range patterns {
		patterns[i] = uint64(i)
	}
	return patterns
}

func TestCastsOfEveryNarrowValue(t *testing.T) {
	for _, from := range []tensor.DType{tensor.F8E4M3, tensor.F8E5M2, tensor.F8E8M0, tensor.BF16, tensor.F16} {
		t.Run(from.String(), func(t *testing.T) { checkCasts(t, from, everyPattern(from)) })
	}
}

// The hard inputs are the midpoints between a target's values, and their neighbours. An F64
// neighbour shows double rounding, since as a float32 it is the midpoint.
func TestCastsOfWideValuesAroundTies(t *testing.T) {
	singles := []uint64{0x7f7fffff, 0x7f800000, 0x7f800001, 0x7fffffff, 0xffffffff, 1}
	doubles := []uint64{math.Float64bits(math.MaxFloat64), 0x7ff0 << 48, 0x7ff0<<48 + 1, math.MaxUint64, 1}
	r := seeded()
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F16, tensor.F32} {
		infinity := uint64(1<<layouts[dtype].exponent-1) << layouts[dtype].fraction
		for below := range uint64(2000) {
			below = [...]uint64{below, infinity - 1 - below/100, r.Uint64N(infinity)}[below%3]
			above := min(valueOf(dtype, below+1), math.Ldexp(2, layouts[dtype].bias()))
			tie := pick(r, 0.5, -0.5) * (valueOf(dtype, below) + above)
			single, double := uint64(math.Float32bits(float32(tie))), math.Float64bits(tie)
			singles = append(singles, max(single, 1)-1, single, single+1, uint64(r.Uint32()))
			doubles = append(doubles, double-1, double, double+1)
		}
	}
	checkCasts(t, tensor.F32, singles)
	checkCasts(t, tensor.F64, doubles)
}

func TestOverflowNamesTheValue(t *testing.T) {
	eachImplementation(t, func(t *testing.T) {
		r := seeded()
		for range 50 {
			values := slices.Repeat([]float32{1}, 70*40)
			values[r.IntN(len(values))] = -70000
			err := Copy(scattered(r, tensor.F16, 70, 40), FloatBlock(values, tensor.Shape{70, 40}))
			must.Fail(t, err, "value -70000 overflows F16")
		}
	})
}
