//go:build !purego

package vector

import (
	"math"
	"slices"
)

// leastTableWeights is the size of the smallest tile for which a codeTable is quicker than dividing.
const leastTableWeights = 8 << 10

// A codeTable gives the E4M3 codes under one scale with no division. Doubling a weight adds 128 to its BF16 bits
// and 8 to its code, so the 128 BF16 mantissas decide all normal codes. Within 8 consecutive mantissas the code
// rises at most once, so 16 entries are enough. With size as the BF16 bits of a weight's magnitude, and modulo 2^16:
//
//	code    = (size + rise[size>>3&15] + toCode) >> 4
//	decoded = code<<4 + value[code&15] + toValue
//
// The assembly knows the order of the fields, and wants each 16-bit number twice.
type codeTable struct {
	rise, value     [16]byte
	toCode, toValue [2]uint16
	// The table holds for sizes from least to least + span.
	least, span [2]uint16
	scale       float32
}

func newCodeTable(scale float32, d Division) codeTable {
	if scale < 0x1p-100 { // Weights may then be subnormal themselves, so the table holds for no size.
		return codeTable{least: twice(math.MaxUint16), scale: scale}
	}
	sizeBelow := func(v float32) int { return int(math.Float32bits(v) >> 16) }
	var sizes [128]uint16
	var codes [128]byte
	first := sizeBelow(4*scale) &^ 127
	for i := range sizes {
		sizes[i] = uint16(first + i)
	}
	var sums [2][16]float32
	quantiseE4M3AVX2(&sums, &codes[0], &sizes[0], &As[byte]([]float32{scale})[0], 1, len(sizes), len(sizes), d.BF16, 0)
	var rise, value [16]int
	for i := range 16 {
		next := 8*i + 1
		for next < 8*i+8 && codes[next] == codes[8*i] {
			next++
		}
		rise[i] = (int(codes[8*i])+1)<<4 - (first + next)
		value[i] = int(half(E4M3[0x40+i]*scale)) - (0x40+i)<<4
	}
	least, greatest := sizeBelow(scale*0x1p-6)+1, sizeBelow(scale*448)+1
	s := codeTable{least: twice(least), span: twice(greatest - least), scale: scale}
	s.rise, s.toCode = asBytes(rise)
	s.value, s.toValue = asBytes(value)
	return s
}

// asBytes splits numbers that are close together into bytes and a base. A byte shuffle also puts the first of
// them in the high half of each lane, which the base takes away again.
func asBytes(numbers [16]int) (bytes [16]byte, base [2]uint16) {
	least := slices.Min(numbers[:])
	for i, n := range numbers {
		bytes[i] = byte(n - least)
	}
	return bytes, twice(least - int(bytes[0])<<8)
}

func twice(n int) [2]uint16 { return [2]uint16{uint16(n), uint16(n)} }
