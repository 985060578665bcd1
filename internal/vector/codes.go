package vector

import "math"

// E4M3 holds the value of each FP8 code.
var E4M3 = func() (values [256]float32) {
	for code := range 0x7f {
		fraction, exponent := code&7, code>>3
		if exponent > 0 {
			fraction += 8
		}
		values[code] = float32(math.Ldexp(float64(fraction), max(exponent, 1)-10))
		values[code|0x80] = -values[code]
	}
	values[0x7f], values[0xff] = float32(math.NaN()), float32(math.NaN())
	return values
}()

// ToE4M3 returns the code nearest to v, ties to even. It saturates at 448.
func ToE4M3(v float32) byte {
	const leastNormal, anchor = 121 << 23, 0x1p14 // a float32 near the anchor has the step of the subnormal codes
	bits := math.Float32bits(v)
	size := bits &^ signBit
	if size < leastNormal {
		size = math.Float32bits(math.Float32frombits(size)+anchor) - math.Float32bits(anchor)
	} else {
		size = (size - 120<<23 + 1<<19 - 1 + size>>20&1) >> 20
	}
	return byte(bits>>31<<7 | min(size, 0x7e))
}

// Code is a kind of code, and a way of rounding to it.
type Code int

// The kinds of code. Of two that share a byte, the first is the low nibble.
const (
	// CodeE4M3 is that of ToE4M3.
	CodeE4M3 Code = iota
	// CodeInt4 is a value rounded to even and clamped to -8..7, plus 8.
	CodeInt4
	// CodeE2M1 is FP4, with ties to even. The sign bit is set below zero, and so not for -0.
	CodeE2M1
	CodeE2M1TiesToZero
)

// Pack writes the code of each value.
func (c Code) Pack(codes []byte, values []float32) {
	switch c {
	case CodeE4M3:
		for i := packE4M3Vector(codes, values); i < len(values); i++ {
			codes[i] = ToE4M3(values[i])
		}
	case CodeInt4:
		packPairs(codes, values, packInt4Vector(codes, values), toInt4)
	case CodeE2M1:
		packPairs(codes, values, packE2M1Vector(codes, values, &tiesToEven), tiesToEven.toE2M1)
	case CodeE2M1TiesToZero:
		packPairs(codes, values, packE2M1Vector(codes, values, &tiesToZero), tiesToZero.toE2M1)
	}
}

func packPairs(codes []byte, values []float32, from int, code func(float32) byte) {
	for i := from; i < len(values); i += 2 {
		codes[i/2] = code(values[i]) | code(values[i+1])<<4
	}
}

func toInt4(v float32) byte { return byte(math.RoundToEven(float64(min(max(v, -8), 7))) + 8) }

// ties holds the greatest magnitude that rounds to each E2M1 code but the last.
type ties [7]float32

var (
	tiesToZero = ties{0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5}
	tiesToEven = ties{0.25, math.Nextafter32(0.75, 0), 1.25, math.Nextafter32(1.75, 0), 2.5, math.Nextafter32(3.5, 0), 5}
)

func (t *ties) toE2M1(v float32) (code byte) {
	if v < 0 {
		code, v = 8, -v
	}
	for _, tie := range t {
		if v > tie {
			code++
		}
	}
	return code
}

// Nibbles holds the value of each four-bit code.
type Nibbles [16]float32

// Expand writes (value - zero) * scale as BF16 for each code, the low nibble first. Each group has a
// zero and a scale, and the products must be finite.
func (n *Nibbles) Expand(dst []uint16, codes []byte, zeros, scales []float32, group int) {
	for i := expandNibblesVector(dst, codes, zeros, scales, group, n) * group; i < len(dst); i++ {
		dst[i] = half((n[codes[i/2]>>(i%2*4)&15] - zeros[i/group]) * scales[i/group])
	}
}

// ExpandE4M3 writes value * scale as BF16 for each code, and reports whether all are finite.
func ExpandE4M3(dst []uint16, codes []byte, scales []float32, group int) (finite bool) {
	finite = true
	for i := expandE4M3Vector(dst, codes, scales, group) * group; i < len(dst); i++ {
		dst[i] = half(E4M3[codes[i]] * scales[i/group])
		finite = finite && dst[i]&0x7f80 != 0x7f80
	}
	return finite
}

func half(v float32) uint16 { return uint16(math.Float32bits(BF16(v)) >> 16) }
