// Package testfile gives the containers' tests files in memory, of any size.
package testfile

import (
	"cmp"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// File is a tensor.File that is zero outside its patches.
type File struct {
	Reads   atomic.Int64
	size    int64
	patches []formats.Patch // sorted
}

// New returns a file that holds data.
func New(data []byte) *File {
	return &File{size: int64(len(data)), patches: []formats.Patch{{Data: data}}}
}

// Load returns a file that holds the one at path.
func Load(t testing.TB, path string) *File {
	t.Helper()
	return New(must.Get(os.ReadFile(path)))
}

// Render writes an image as a run would, and fails unless the frame and the tensors tile the file. A tensor
// starts with its entry in data, if there is one, and the rest is zeros that no CRC covers.
func Render(t testing.TB, image formats.Image, tensors []tensor.Info, data [][]byte) *File {
	t.Helper()
	f := &File{size: image.Size}
	var ranges [][2]int64
	crcs := make([]uint32, len(tensors))
	for i, info := range tensors {
		ranges = append(ranges, [2]int64{image.Offsets[i], info.Size()})
		if i < len(data) && len(data[i]) > 0 {
			crcs[i] = crc32.ChecksumIEEE(data[i])
			f.patches = append(f.patches, formats.Patch{Offset: image.Offsets[i], Data: data[i]})
		}
	}
	for _, patch := range image.Frame(crcs) {
		ranges = append(ranges, [2]int64{patch.Offset, int64(len(patch.Data))})
		f.patches = append(f.patches, patch)
	}
	slices.SortFunc(f.patches, func(a, b formats.Patch) int { return cmp.Compare(a.Offset, b.Offset) })
	slices.SortFunc(ranges, func(a, b [2]int64) int { return slices.Compare(a[:], b[:]) })
	var end int64
	for _, r := range append(ranges, [2]int64{image.Size, 0}) {
		if r[0] != end {
			t.Fatalf("a part of the image starts at %d, but the one before ends at %d", r[0], end)
		}
		end += r[1]
	}
	return f
}

// Name implements tensor.File.
func (f *File) Name() string { return "FILE" }

// Size implements tensor.File.
func (f *File) Size() int64 { return f.size }

// ReadAt implements tensor.File.
func (f *File) ReadAt(data []byte, offset int64) (int, error) {
	f.Reads.Add(1)
	n := max(0, min(int64(len(data)), f.size-offset))
	clear(data[:n])
	first, _ := slices.BinarySearchFunc(f.patches, offset, func(p formats.Patch, offset int64) int {
		return cmp.Compare(p.Offset+int64(len(p.Data)), offset)
	})
	for _, p := range f.patches[first:] {
		if p.Offset >= offset+n {
			break
		}
		copy(data[max(0, p.Offset-offset):n], p.Data[max(0, offset-p.Offset):])
	}
	if n < int64(len(data)) {
		return int(n), io.EOF
	}
	return int(n), nil
}

// Bytes returns the whole file.
func (f *File) Bytes() []byte {
	data := make([]byte, f.size)
	_, _ = f.ReadAt(data, 0)
	return data
}

// EveryDType returns tensors of each dtype, with odd sizes, a scalar and an empty one among
// them, and data for each that is like no other's.
func EveryDType() (tensors []tensor.Info, data [][]byte) {
	shapes := []tensor.Shape{{3}, {3, 5}, {}, {1, 2, 1, 3}, {0, 4}}
	for d := tensor.BF16; d <= tensor.I64; d++ {
		info := tensor.Info{Name: d.String(), DType: d, Shape: shapes[int(d)%len(shapes)]}
		bytes := make([]byte, info.Size())
		for i := range bytes {
			bytes[i] = byte(int(d)*7 + i)
		}
		tensors, data = append(tensors, info), append(data, bytes)
	}
	return tensors, data
}

// Elements returns the bytes of a view in row-major order.
func Elements(t testing.TB, v tensor.View) []byte {
	t.Helper()
	if v.Contiguous() {
		data := make([]byte, v.Size())
		must.Get(v.File.ReadAt(data, v.Offset))
		return data
	}
	axis := slices.IndexFunc(v.Shape, func(n int) bool { return n > 1 })
	var data []byte
	for i := range v.Shape[axis] {
		data = append(data, Elements(t, v.Slice(tensor.Whole(v.Shape).With(axis, i, 1)))...)
	}
	return data
}

// CheckBounds fails if a view reaches outside its file.
func CheckBounds(t testing.TB, v tensor.View) {
	t.Helper()
	span := int64(v.Shape.Span(v.Strides) * v.DType.Size())
	if v.Shape.Check() != nil || v.Offset < 0 || span < 0 || v.Offset+span > v.File.Size() {
		t.Fatalf("%v: shape %v, strides %v at %d is outside %d bytes", v, v.Shape, v.Strides, v.Offset, v.File.Size())
	}
}
