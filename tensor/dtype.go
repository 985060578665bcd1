// Package tensor owns the vocabulary that every other package shares: element types, shapes,
// boxes, and strided tensors in memory (Block) and in files (View). It does no I/O.
//
// Dimensions and strides count elements and are ints, so a 64-bit platform is assumed.
// All data is little-endian.
package tensor

import (
	"fmt"
	"strings"
)

// DType is an element type. The zero value means "not stated".
type DType uint8

// The element types.
const (
	BF16 DType = iota + 1
	F16
	F32
	F64
	F8E4M3
	F8E5M2
	F8E8M0
	Bool
	U8
	I8
	U16
	I16
	U32
	I32
	U64
	I64
)

var dtypes = [...]struct {
	name string
	size int
}{
	0:    {"unset", 0},
	BF16: {"BF16", 2}, F16: {"F16", 2}, F32: {"F32", 4}, F64: {"F64", 8},
	F8E4M3: {"F8_E4M3", 1}, F8E5M2: {"F8_E5M2", 1}, F8E8M0: {"F8_E8M0", 1},
	Bool: {"BOOL", 1}, U8: {"U8", 1}, I8: {"I8", 1}, U16: {"U16", 2}, I16: {"I16", 2},
	U32: {"U32", 4}, I32: {"I32", 4}, U64: {"U64", 8}, I64: {"I64", 8},
}

// ParseDType is the inverse of String, in any letter case.
func ParseDType(name string) (DType, error) {
	for d := BF16; d <= I64; d++ {
		if strings.EqualFold(name, dtypes[d].name) {
			return d, nil
		}
	}
	return 0, fmt.Errorf("unknown dtype %q", name)
}

// String returns the name that safetensors uses.
func (d DType) String() string { return dtypes[d].name }

// Size returns the bytes in one element.
func (d DType) Size() int { return dtypes[d].size }

// IsFloat reports whether d is a floating-point type of any width.
func (d DType) IsFloat() bool { return d >= BF16 && d <= F8E8M0 }

// Holds reports whether every value of other is also a value of d, so that a cast loses nothing.
func (d DType) Holds(other DType) bool {
	switch d {
	case F64, F32:
		return other.IsFloat() && other.Size() <= d.Size()
	case BF16, F16:
		return other == d || other == F8E4M3 || other == F8E5M2
	default:
		return other == d
	}
}

// MarshalText writes the name, so that JSON shows "BF16" and not a number.
func (d DType) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads what MarshalText writes.
func (d *DType) UnmarshalText(text []byte) (err error) {
	*d, err = ParseDType(string(text))
	return err
}
