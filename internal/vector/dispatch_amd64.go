//go:build !purego

package vector

import (
	"math"

	"golang.org/x/sys/cpu"
)

//go:generate go run -C ../../kernels/asm ./convert -rows -out ../../internal/vector/avx2_amd64.s -stubs ../../internal/vector/avx2_amd64.go -pkg vector

// Each function here does the leading groups or values that suit the vector unit, and counts them.
// It slices its arguments to the lengths that the assembly will touch.

var useAVX2 = cpu.X86.HasAVX2 && cpu.X86.HasFMA

const step = 16

func wholeGroups(n, group int) int {
	if !useAVX2 || group%step != 0 {
		return 0
	}
	return n / group
}

func wholeSteps(n int) int { return wholeGroups(n, step) * step }

func largestVector(largest, values []float32, group int) int {
	n := wholeGroups(len(values), group)
	if n > 0 {
		largestOfGroups(&largest[:n][0], &values[0], n, group)
	}
	return n
}

func divideVector(values, divisors []float32, group int, addend float32, toBF16 bool) int {
	n := wholeGroups(len(values), group)
	if n > 0 && toBF16 {
		divideGroupsBF16(&values[0], &divisors[:n][0], n, group, addend)
	} else if n > 0 {
		divideGroups(&values[0], &divisors[:n][0], n, group, addend)
	}
	return n
}

func distanceVector[T Float](want, got []T) (done int, gap, norm float64) {
	var sums [2][8]float32
	done = wholeSteps(len(want))
	if a, b := As[byte](want[:done]), As[byte](got[:done]); len(a) > 2*done {
		sumSquaresF32(&sums, &a[0], &b[0], done)
	} else if done > 0 {
		sumSquaresBF16(&sums, &a[0], &b[0], done)
	}
	for lane := range sums[0] {
		gap, norm = gap+float64(sums[0][lane]), norm+float64(sums[1][lane])
	}
	if math.IsInf(gap+norm, 0) {
		return 0, 0, 0
	}
	return done, gap, norm
}

func packE4M3Vector(codes []byte, values []float32) int {
	n := wholeSteps(len(values))
	if n > 0 {
		packE4M3(&codes[:n][0], &values[0], n)
	}
	return n
}

func packInt4Vector(codes []byte, values []float32) int {
	n := wholeSteps(len(values))
	if n > 0 {
		packInt4(&codes[:n/2][0], &values[0], n)
	}
	return n
}

func packE2M1Vector(codes []byte, values []float32, ties *Ties) int {
	n := wholeSteps(len(values))
	if n > 0 {
		packE2M1(&codes[:n/2][0], &values[0], n, &ties[0])
	}
	return n
}

func expandNibblesVector(dst []uint16, codes []byte, zeros, scales []float32, group int, table *Nibbles) int {
	n := wholeGroups(len(dst), group)
	if n > 0 {
		expandNibbles(&dst[0], &codes[:n*group/2][0], &zeros[:n][0], &scales[:n][0], n, group, &table[0])
	}
	return n
}

// expandE4M3Vector leaves NaN and overflow to the portable code.
func expandE4M3Vector(dst []uint16, codes []byte, scales []float32, group int) int {
	n := wholeGroups(len(dst), group)
	if n > 0 && expandE4M3(&dst[0], &codes[:n*group][0], &scales[:n][0], n, group) != 0 {
		return 0
	}
	return n
}

func productVector(dst, left, right []float32, pitch int) bool {
	cols := len(dst) / ProductRows
	if cols == 0 || wholeSteps(cols) != cols {
		return false
	}
	product(&dst[0], &left[0], &right[0], cols, len(left)/ProductRows, pitch)
	return true
}

func addScaledVector(values, delta []float32, scale float32, toBF16 bool) int {
	n := wholeSteps(len(values))
	if n > 0 && toBF16 {
		addScaledBF16(&values[0], &delta[0], n, scale)
	} else if n > 0 {
		addScaled(&values[0], &delta[0], n, scale)
	}
	return n
}
