package kernels

import (
	"fmt"
	"math"

	"github.com/moeckpt/moeckpt/tensor"
)

// castChunk is how many elements the portable casts hold as float32 at a time.
const castChunk = 128

func checkCast(to, from tensor.DType) error {
	if to != from && (!from.IsFloat() || !to.IsFloat() || to.Size() == 1) {
		return fmt.Errorf("cannot cast %v to %v: only floats are cast, to BF16, F16, F32 or F64", from, to)
	}
	return nil
}

func overflow(value any, to tensor.DType) error {
	return fmt.Errorf("value %v overflows %v to infinity", value, to)
}

// cast converts between dense matrices of different dtypes.
func cast(dst, src matrix) error {
	done := castVector(dst, src)
	if done == dst.cols {
		return nil
	}
	dst, src = dst.from(done), src.from(done)
	var chunk [castChunk]float32
	for t := range dst.tiles(1, castChunk) {
		to, from, values := dst.part(t).row(0), src.part(t).row(0), chunk[:t.cols]
		if src.dtype == tensor.F64 {
			if err := narrowF64(to, dst.dtype, as[float64](from), values); err != nil {
				return err
			}
			continue
		}
		widen(values, from, src.dtype)
		if i := narrow(to, dst.dtype, values); i >= 0 {
			return overflow(values[i], dst.dtype)
		}
	}
	return nil
}

// castStrided gathers, casts and scatters through scratch tiles.
func castStrided(dst, src matrix) error {
	var gathered, converted [2 << 10]byte
	for t := range dst.strips(len(gathered) / max(dst.dtype.Size(), src.dtype.Size())) {
		to, from := dst.part(t), src.part(t)
		if !src.dense() {
			from = packed(gathered[:], src.dtype, t.rows, t.cols)
			move(from, src.part(t))
		}
		if !dst.dense() {
			to = packed(converted[:], dst.dtype, t.rows, t.cols)
		}
		if err := cast(to, from); err != nil {
			return err
		}
		if !dst.dense() {
			move(dst.part(t), to)
		}
	}
	return nil
}

// widen reads floats of at most 32 bits, all of which a float32 holds exactly.
func widen(values []float32, src []byte, dtype tensor.DType) {
	switch dtype {
	case tensor.BF16:
		for i, h := range as[uint16](src) {
			values[i] = fromBF16(h)
		}
	case tensor.F16:
		for i, h := range as[uint16](src) {
			values[i] = fromF16(h)
		}
	case tensor.F8E4M3:
		for i, q := range src {
			values[i] = e4m3Values[q]
		}
	case tensor.F8E5M2:
		for i, q := range src {
			values[i] = fromF16(uint16(q) << 8)
		}
	case tensor.F8E8M0:
		for i, e := range src {
			values[i] = fromE8M0(e)
		}
	default:
		copy(values, as[float32](src))
	}
}

// narrow stores values as dtype. It returns the index of one that overflows, or -1.
func narrow(dst []byte, dtype tensor.DType, values []float32) int {
	switch halves := as[uint16](dst); dtype {
	case tensor.BF16:
		for i, v := range values {
			if halves[i] = toBF16(v); halves[i]&0x7fff == 0x7f80 && finite(v) {
				return i
			}
		}
	case tensor.F16:
		for i, v := range values {
			if halves[i] = toF16(v); halves[i]&0x7fff == 0x7c00 && finite(v) {
				return i
			}
		}
	case tensor.F64:
		doubles := as[float64](dst)
		for i, v := range values {
			doubles[i] = float64(v)
		}
	default:
		copy(as[float32](dst), values)
	}
	return -1
}

// narrowF64 stores float64 values as dtype with a single rounding.
func narrowF64(dst []byte, dtype tensor.DType, src []float64, scratch []float32) error {
	for i, v := range src {
		if dtype != tensor.F32 {
			scratch[i] = roundToOdd(v)
		} else if scratch[i] = float32(v); !finite(scratch[i]) && math.Abs(v) <= math.MaxFloat64 {
			return overflow(v, dtype)
		}
	}
	if i := narrow(dst, dtype, scratch); i >= 0 {
		return overflow(src[i], dtype)
	}
	return nil
}
