package kernels

import "math"

const (
	f32Sign     = 1 << 31
	f32Infinity = 0x7f800000
	f32NaN      = 0x7fc00000
	maxE4M3     = 448
)

func finite(v float32) bool { return math.Float32bits(v)&f32Infinity != f32Infinity }

func fromBF16(h uint16) float32 { return math.Float32frombits(uint32(h) << 16) }

func toBF16(v float32) uint16 {
	bits := math.Float32bits(v)
	if bits&^f32Sign > f32Infinity {
		return uint16((bits | f32NaN) >> 16)
	}
	return uint16(shiftToEven(bits, 16))
}

func fromF16(h uint16) float32 {
	sign, magnitude := uint32(h>>15)<<31, uint32(h&0x7fff)
	switch {
	case magnitude >= 0x7c00:
		return math.Float32frombits(sign | f32Infinity | magnitude<<13)
	case magnitude < 0x400:
		return math.Float32frombits(sign | math.Float32bits(float32(magnitude)*0x1p-24))
	default:
		return math.Float32frombits(sign | (magnitude<<13 + (127-15)<<23))
	}
}

func toF16(v float32) uint16 {
	bits := math.Float32bits(v)
	sign, magnitude := uint16(bits>>31)<<15, bits&^f32Sign
	if magnitude > f32Infinity {
		return sign | 0x7e00 | uint16(magnitude>>13&0x3ff)
	}
	return sign | uint16(min(roundMagnitude(magnitude, 10, 15), 0x7c00))
}

func fromE4M3(q uint8) float32 {
	if q&0x7f == 0x7f {
		return math.Float32frombits(uint32(q>>7)<<31 | f32NaN)
	}
	// One place lower than F16's fields, the exponent reads 8 too small, subnormals included.
	return fromF16(uint16(q&0x80)<<8|uint16(q&0x7f)<<7) * 0x1p8
}

// toE4M3 saturates at the largest value. It is not for NaN.
func toE4M3(v float32) uint8 {
	bits := math.Float32bits(v)
	return uint8(bits>>31)<<7 | uint8(min(roundMagnitude(bits&^f32Sign, 3, 7), 0x7e))
}

var e4m3Values = func() (values [256]float32) {
	for q := range values {
		values[q] = fromE4M3(uint8(q))
	}
	return values
}()

func fromE8M0(e uint8) float32 {
	switch e {
	case 0:
		return 0x1p-127
	case 0xff:
		return math.Float32frombits(f32NaN)
	default:
		return math.Float32frombits(uint32(e) << 23)
	}
}

// roundMagnitude encodes a positive float32 in a format with fewer fraction bits and a smaller
// exponent bias. The result may lie past that format's largest value.
func roundMagnitude(magnitude, fraction, bias uint32) uint32 {
	if magnitude >= (128-bias)<<23 {
		return shiftToEven(magnitude-(127-bias)<<23, 23-fraction)
	}
	// Adding a number whose last place is one subnormal step makes the hardware do the rounding.
	anchor := (128 - bias + 23 - fraction) << 23
	return math.Float32bits(math.Float32frombits(magnitude)+math.Float32frombits(anchor)) - anchor
}

// shiftToEven drops n bits, rounding to nearest even.
func shiftToEven(bits, n uint32) uint32 { return (bits + 1<<(n-1) - 1 + bits>>n&1) >> n }

// roundToOdd narrows v so that rounding the result to a 16-bit float is the same as rounding v
// itself: an inexact result ends in a 1, and so is never taken for a tie.
func roundToOdd(v float64) float32 {
	nearest := float32(v)
	bits := math.Float32bits(nearest)
	switch size, rounded := math.Abs(v), math.Abs(float64(nearest)); {
	case rounded > size:
		bits = (bits - 1) | 1
	case rounded < size:
		bits |= 1
	}
	return math.Float32frombits(bits)
}
