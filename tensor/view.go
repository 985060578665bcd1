package tensor

import (
	"fmt"
	"io"
)

// File is where stored tensors are read from. ReadAt must be safe for concurrent use, and
// the value must be comparable.
type File interface {
	io.ReaderAt
	// Name is how messages refer to the file.
	Name() string
	Size() int64
}

// Info describes a tensor without saying where it is.
type Info struct {
	Name  string `json:"name"`
	DType DType  `json:"dtype"`
	Shape Shape  `json:"shape"`
}

// Size returns the bytes of the tensor's elements.
func (i Info) Size() int64 { return int64(i.Shape.Elements()) * int64(i.DType.Size()) }

// Storage is a range of a file for which the container records a checksum.
type Storage struct {
	Offset, Size int64
	CRC32        uint32
}

// View is a strided tensor in a file. Parts of a view keep the name of the whole.
type View struct {
	Info
	File    File
	Offset  int64 // of the first element, in bytes
	Strides []int // in elements, never negative
	// Storage is the checksummed range that holds the view, or nil if there is no checksum.
	Storage *Storage
}

// Slice returns a part of the view.
func (v View) Slice(box Box) View {
	v.Offset += int64(box.offset(v.Strides) * v.DType.Size())
	v.Shape = box.Size
	return v
}

// Contiguous reports whether the view is row-major with no gaps.
func (v View) Contiguous() bool { return v.Shape.rowMajor(v.Strides) }

// Reshape reads the bytes of a contiguous view under another shape.
func (v View) Reshape(shape Shape) (View, error) {
	if !v.Contiguous() || shape.Elements() != v.Shape.Elements() {
		return View{}, fmt.Errorf("%v: shape %v with strides %v cannot be read as %v", v, v.Shape, v.Strides, shape)
	}
	v.Shape, v.Strides = shape, shape.Strides()
	return v, nil
}

// String returns "file: tensor", the way that messages begin.
func (v View) String() string { return v.File.Name() + ": " + v.Name }
