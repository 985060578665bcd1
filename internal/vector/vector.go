// Package vector holds the loops over rows of float32 from which the number formats and the merging of
// adapters are made. Each has a portable form, which defines it, and forms for AVX2 or AVX-512 with the same results.
//
// A group is a run of values that share a scale. Only the last group of a row may be short.
package vector

import (
	"math"
	"unsafe"
)

const signBit, infinity = 1 << 31, 0x7f800000

// As reads the same memory as elements of another type. The supported processors are little-endian.
func As[To, From any](values []From) []To {
	var to To
	var from From
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(values))), uintptr(len(values))*unsafe.Sizeof(from)/unsafe.Sizeof(to))
}

// Finite reports whether v is neither NaN nor infinite.
func Finite(v float32) bool { return math.Float32bits(v)&infinity != infinity }

// BF16 rounds to the nearest BF16 number, ties to even.
func BF16(v float32) float32 {
	if !Finite(v) {
		return v
	}
	bits := math.Float32bits(v)
	return math.Float32frombits((bits + 0x7fff + bits>>16&1) &^ 0xffff)
}

// Largest raises each of largest to the greatest magnitude in its group. NaN counts as the greatest of all.
func Largest(largest, values []float32, group int) {
	most := As[uint32](largest)
	for g := largestVector(largest, values, group); g*group < len(values); g++ {
		for _, bits := range As[uint32](values[g*group : min((g+1)*group, len(values))]) {
			most[g] = max(most[g], bits&^signBit)
		}
	}
}

// Division says how a library takes the quotient of a weight and its scale.
type Division struct {
	// BF16 rounds the quotient to that type.
	BF16 bool
	// PlusZero turns -0 into 0.
	PlusZero bool
}

// Divide divides each group of values by its divisor. With BF16 they must be finite.
func (d Division) Divide(values, divisors []float32, group int) {
	if len(values) == 0 {
		return
	}
	addend := math.Float32frombits(signBit) // adding -0 changes nothing
	if d.PlusZero {
		addend = 0
	}
	for i := divideVector(values, divisors, group, addend, d.BF16) * group; i < len(values); i++ {
		if values[i] = values[i]/divisors[i/group] + addend; d.BF16 {
			values[i] = BF16(values[i])
		}
	}
}

// Float is a float32, or the bits of a BF16.
type Float interface{ float32 | uint16 }

// Distance returns the squared L2 norms of got - want and of want. The last digits depend on the processor.
func Distance[T Float](want, got []T) (gap, norm float64) {
	value := func(v T) float64 {
		if unsafe.Sizeof(v) == 2 {
			return float64(math.Float32frombits(uint32(v) << 16))
		}
		return float64(v)
	}
	done, gap, norm := distanceVector(want, got)
	for i := done; i < len(want); i++ {
		w, off := value(want[i]), value(want[i])-value(got[i])
		gap, norm = gap+off*off, norm+w*w
	}
	return gap, norm
}
