//go:build !purego

package vector

import (
	"math"

	"golang.org/x/sys/cpu"
)

//go:generate go run -C ../../kernels/asm ./convert -rows -out ../../internal/vector/avx2_amd64.s -stubs ../../internal/vector/avx2_amd64.go -pkg vector
//go:generate go run -C ../../kernels/asm ./convert -avx512 -out ../../internal/vector/avx512_amd64.s -stubs ../../internal/vector/avx512_amd64.go -pkg vector

// Each function here does the leading groups or values that suit the vector unit, and counts them.
// It slices its arguments to the lengths that the assembly will touch.

var (
	useAVX2   = cpu.X86.HasAVX2 && cpu.X86.HasFMA
	useAVX512 = useAVX2 && cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW
)

const step = 16

func wholeGroups(n, group int) int {
	if !useAVX2 || group%step != 0 {
		return 0
	}
	return n / group
}

// wide reports whether AVX-512 can take n values in whole steps.
func wide(n int) bool { return useAVX512 && n%(2*step) == 0 }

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

func packE2M1Vector(codes []byte, values []float32, t *ties) int {
	n := wholeSteps(len(values))
	if n > 0 {
		packE2M1(&codes[:n/2][0], &values[0], n, &t[0])
	}
	return n
}

func expandNibblesVector(dst []uint16, codes []byte, zeros, scales []float32, group int, table *Nibbles) int {
	n := wholeGroups(len(dst), group)
	if n > 0 && wide(group) {
		lookUpNibbles(&dst[0], &codes[:n*group/2][0], &zeros[:n][0], &scales[:n][0], n, group, &table[0])
	} else if n > 0 {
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

func addProductVector(dst Matrix, left []float32, right Matrix, scale float32, toBF16 bool) int {
	const height = 4
	cols := wholeSteps(dst.Cols)
	if cols == 0 {
		return 0
	}
	loop, rank := addProductAVX2, right.Rows
	if wide(cols) {
		loop = addProductAVX512
	}
	from := &right.Values[:(rank-1)*right.Pitch+cols][0]
	for r := 0; r < dst.Rows; {
		rows, dstPitch, leftPitch := height, dst.Pitch, rank
		if r+height > dst.Rows { // The loop then does one row four times over, to the same end.
			rows, dstPitch, leftPitch = 1, 0, 0
		}
		to, factors := dst.Values[r*dst.Pitch:][:(rows-1)*dstPitch+cols], left[r*rank:][:rows*rank]
		loop(&to[0], &factors[0], from, cols, rank, dstPitch, leftPitch, right.Pitch, scale, toBF16)
		r += rows
	}
	return cols
}

func (r Rows) suitVectors() bool {
	return useAVX2 && len(r.Weights) > 0 && r.Cols%step == 0 && r.Group%step == 0
}

func largestOfTilesVector(largest []float32, r Rows) bool {
	if !r.suitVectors() {
		return false
	}
	largestOfTiles(&largest[:r.tiles()][0], &r.Weights[0], r.count(), r.Cols, r.Group)
	return true
}

// A quantiseLoop encodes rows. Its argument tiles has a scale for each tile or, in lookingUp, a codeTable.
type quantiseLoop struct {
	avx2, avx512 func(sums *[2][16]float32, codes *byte, weights *uint16, tiles *byte, rows, cols, group int, toBF16 bool, plusZero uint16)
	bits         int
}

var (
	dividing = [...]quantiseLoop{
		CodeE4M3: {quantiseE4M3AVX2, quantiseE4M3AVX512, 8},
		CodeInt4: {quantiseInt4AVX2, quantiseInt4AVX512, 4},
		CodeE2M1: {quantiseE2M1AVX2, quantiseE2M1AVX512, 4},
	}
	lookingUp = quantiseLoop{lookUpE4M3AVX2, lookUpE4M3AVX512, 8}
)

func quantiseVector(codes []byte, code Code, r Rows, scales []float32, d Division) (sums [2][16]float32, ok bool) {
	if !r.suitVectors() {
		return sums, false
	}
	loop, tiles := dividing[code], As[byte](scales[:r.tiles()])
	if code == CodeE4M3 && r.count()*min(r.Group, r.Cols) >= leastTableWeights {
		all := make([]codeTable, r.tiles())
		for i := range all {
			all[i] = newCodeTable(scales[i], d)
		}
		loop, tiles = lookingUp, As[byte](all)
	}
	run, plusZero := loop.avx2, uint16(0)
	if wide(r.Cols) && wide(r.Group) {
		run = loop.avx512
	}
	if d.PlusZero {
		plusZero = 1
	}
	run(&sums, &codes[:len(r.Weights)*loop.bits/8][0], &r.Weights[0], &tiles[0], r.count(), r.Cols, r.Group, d.BF16, plusZero)
	return sums, true
}
