// Package safetensors reads the header of a safetensors file and lays out new ones.
//
// A file is a little-endian uint64 N, then N bytes of JSON, then the data. The JSON is one object
// that maps each tensor's name to
//
//	{"dtype": "BF16", "shape": [8, 32], "data_offsets": [begin, end]}
//
// and, optionally, "__metadata__" to an object of strings. Spaces may pad it. Offsets count bytes
// from the start of the data. Tensors are row-major and little-endian, and together they cover
// the data exactly: no overlap, no hole, nothing after the last. There is no checksum.
package safetensors

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/formats/internal/input"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	lengthSize  = 8
	metadataKey = "__metadata__"

	maxHeaderSize = 100_000_000 // as in the reference implementation
	maxKeys       = 1 << 19     // tensors and metadata keys together
)

// Header is what a file says about itself.
type Header struct {
	Tensors  []tensor.View     // in the order of their data
	Metadata map[string]string // nil if the file has none
}

// Read parses and checks the header. It reads no tensor data.
func Read(f tensor.File) (*Header, error) {
	header, err := read(f)
	if err != nil {
		return nil, input.Explain(f, input.Safetensors, err)
	}
	return header, nil
}

func read(f tensor.File) (*Header, error) {
	text, err := readJSON(f)
	if err != nil {
		return nil, err
	}
	header, err := parseHeader(text)
	if err != nil {
		return nil, err
	}
	// An empty tensor shares its offset with the next one, and goes first.
	slices.SortStableFunc(header.Tensors, func(a, b tensor.View) int {
		if a.Offset != b.Offset {
			return cmp.Compare(a.Offset, b.Offset)
		}
		return cmp.Compare(a.Size(), b.Size())
	})
	return header, locate(header.Tensors, f, lengthSize+int64(len(text)))
}

func readJSON(f tensor.File) ([]byte, error) {
	var prefix [lengthSize]byte
	if err := input.ReadAt(f, prefix[:], 0); err != nil {
		return nil, err
	}
	size := binary.LittleEndian.Uint64(prefix[:])
	if size > maxHeaderSize {
		return nil, fmt.Errorf("not a safetensors file: its header would take %d bytes; the limit is %d", size, maxHeaderSize)
	}
	if end := lengthSize + int64(size); end > f.Size() {
		return nil, input.CutShort(f.Size(), end)
	}
	text := make([]byte, size)
	return text, input.ReadAt(f, text, lengthSize)
}

// locate checks that sorted views tile the file from start on, and makes their offsets absolute.
func locate(views []tensor.View, f tensor.File, start int64) error {
	var end int64
	for i := range views {
		v := &views[i]
		if v.Offset < end {
			return fmt.Errorf("%.200q: its data overlaps that of %.200q", v.Name, views[i-1].Name)
		}
		if v.Offset > end {
			return fmt.Errorf("%.200q: %d bytes before its data belong to no tensor", v.Name, v.Offset-end)
		}
		end += v.Size()
		v.File, v.Offset, v.Strides = f, start+v.Offset, v.Shape.Strides()
	}
	if start+end > f.Size() {
		return input.CutShort(f.Size(), start+end)
	}
	if start+end < f.Size() {
		return fmt.Errorf("has %d bytes, but its header accounts for only %d", f.Size(), start+end)
	}
	return nil
}
