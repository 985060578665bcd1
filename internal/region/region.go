// Package region describes the elements of a value by the stored bytes that they come from, so that a
// device which holds those bytes can transpose, gather, decode and compare them by itself.
package region

import (
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/tensor"
)

// Region is a box of a value whose elements all follow from stored tensors in one way.
type Region struct {
	Box tensor.Box
	// Views is one view of the box's shape or, with a Scheme, the cells of each part that the box touches.
	Views []tensor.View
	Form
}

// Form says how stored elements become values. In the zero Form they are the values.
type Form struct {
	// Scheme, if set, decodes whole tiles of codes. At is where those begin in their matrix.
	Scheme schemes.Scheme
	At     [2]int
	// Cast, if set, is the type to which the values are then rounded.
	Cast tensor.DType
}

// Supported reports whether a device can compute the region: a matrix of BF16, F16 or F32 values.
func (r Region) Supported() bool {
	computed := func(dtype tensor.DType) bool {
		return dtype == tensor.BF16 || dtype == tensor.F16 || dtype == tensor.F32
	}
	return len(r.Box.Size) == 2 && (r.Scheme != nil || computed(r.Views[0].DType)) && (r.Cast == 0 || computed(r.Cast))
}
