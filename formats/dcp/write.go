package dcp

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/tensor"
)

// Part is a chunk to be written.
type Part struct {
	Tensor tensor.Info // the whole
	Box    tensor.Box
}

// Value is an object to be written: anything that pickle.Encode takes.
type Value struct {
	Name  string
	Value any
}

// Writer lays out a checkpoint: File for each data file, then Metadata. The zero value is ready
// for use by one goroutine. After an error it must not be used again.
type Writer struct {
	index Metadata
	keys  map[string]*Tensor // nil for an object
	// Items of one dtype and shape, and equal objects, have the same zip headers, so they share one Image.
	chunkImages  map[string]*formats.Image // by dtype and shape
	objectImages map[string]*formats.Image // by pickle
}

// File lays out a data file that holds parts and then values. The image's Offsets are the parts'.
func (w *Writer) File(path string, parts []Part, values []Value) (formats.Image, error) {
	return w.AlignedFile(path, parts, values, 0, nil)
}

// AlignedFile is File with a gap before each part whose index is in phases, which makes its data begin at
// that offset modulo block.
func (w *Writer) AlignedFile(path string, parts []Part, values []Value, block int64, phases map[int]int64) (formats.Image, error) {
	if err := checkPath(path); err != nil {
		return formats.Image{}, err
	}
	if w.keys == nil {
		w.keys, w.chunkImages, w.objectImages = map[string]*Tensor{}, map[string]*formats.Image{}, map[string]*formats.Image{}
	}
	file := &dataFile{path: path, block: block, phases: phases, items: make([]*formats.Image, 0, len(parts)+len(values)), offsets: make([]int64, 0, len(parts))}
	for _, part := range parts {
		if err := w.addPart(file, part); err != nil {
			return formats.Image{}, fmt.Errorf("%s: %q: %w", path, part.Tensor.Name, err)
		}
	}
	for _, value := range values {
		if err := w.addValue(file, value); err != nil {
			return formats.Image{}, fmt.Errorf("%s: %q: %w", path, value.Name, err)
		}
	}
	return formats.Image{Size: file.size, Offsets: file.offsets, Frame: file.frame}, nil
}

var errKeyTaken = errors.New("the key is already used for something else")

func (w *Writer) addPart(file *dataFile, part Part) error {
	t, known := w.keys[part.Tensor.Name]
	if !known {
		if err := part.Tensor.Shape.Check(); err != nil {
			return err
		}
		t = &Tensor{Info: part.Tensor}
		w.keys[t.Name] = t
		w.index.Tensors = append(w.index.Tensors, t)
	}
	if t == nil || t.DType != part.Tensor.DType || !t.Shape.Equal(part.Tensor.Shape) {
		return errKeyTaken
	}
	if !part.Box.Inside(t.Shape) {
		return fmt.Errorf("a chunk of shape %v at %v is not inside the shape %v", part.Box.Size, part.Box.Start, t.Shape)
	}
	id := append(make([]byte, 0, 64), byte(t.DType))
	for _, n := range part.Box.Size {
		id = binary.AppendUvarint(id, uint64(n))
	}
	item, err := sharedImage(w.chunkImages, id, torchzip.Tensor(0), tensor.Info{Name: t.Name, DType: t.DType, Shape: part.Box.Size})
	if err == nil {
		file.align(item)
		t.Chunks = append(t.Chunks, Chunk{part.Box, file.add(item)})
	}
	return err
}

func (w *Writer) addValue(file *dataFile, value Value) error {
	if _, known := w.keys[value.Name]; known {
		return errKeyTaken
	}
	w.keys[value.Name] = nil
	id, err := pickle.Encode(value.Value)
	if err != nil {
		return err
	}
	item, err := sharedImage(w.objectImages, id, value.Value)
	if err == nil {
		w.index.Objects = append(w.index.Objects, Object{value.Name, file.add(item)})
	}
	return err
}

func sharedImage(images map[string]*formats.Image, id []byte, root any, tensors ...tensor.Info) (*formats.Image, error) {
	if image := images[string(id)]; image != nil {
		return image, nil
	}
	image, err := torchzip.Image(root, tensors)
	if err != nil {
		return nil, err
	}
	images[string(id)] = &image
	return &image, nil
}

// Metadata returns the index of the files laid out so far.
func (w *Writer) Metadata() ([]byte, error) {
	items := len(w.keys)
	for _, t := range w.index.Tensors {
		// torch would load a tensor with gaps, and say nothing.
		stored := 0
		for _, chunk := range t.Chunks {
			stored += chunk.Box.Size.Elements()
		}
		if stored != t.Shape.Elements() {
			return nil, fmt.Errorf("%q: its chunks hold %d elements, want %d", t.Name, stored, t.Shape.Elements())
		}
		items += len(t.Chunks)
	}
	if items > maxItems {
		return nil, fmt.Errorf("%s: %w", MetadataName, errTooMany)
	}
	return encodeIndex(&w.index, items), nil
}

// dataFile is a run of items.
type dataFile struct {
	path    string
	items   []*formats.Image
	offsets []int64
	size    int64
	block   int64
	phases  map[int]int64
}

func (f *dataFile) add(item *formats.Image) Location {
	where := Location{f.path, f.size, item.Size}
	for _, offset := range item.Offsets {
		f.offsets = append(f.offsets, f.size+offset)
	}
	f.items = append(f.items, item)
	f.size += item.Size
	return where
}

// align leaves the gap that the next part needs: zeros, which belong to no item.
func (f *dataFile) align(part *formats.Image) {
	phase, wanted := f.phases[len(f.offsets)]
	if !wanted || f.block < 1 {
		return
	}
	if size := ((phase-f.size-part.Offsets[0])%f.block + f.block) % f.block; size > 0 {
		f.add(&formats.Image{Size: size, Frame: func([]uint32) []formats.Patch { return []formats.Patch{{Data: make([]byte, size)}} }})
	}
}

// frame merges each item's trailer with the next item's header into one patch, which halves the writes.
func (f *dataFile) frame(crcs []uint32) []formats.Patch {
	patches := make([]formats.Patch, 0, len(f.offsets)+1)
	var start int64
	for _, item := range f.items {
		for i, patch := range item.Frame(crcs[:len(item.Offsets)]) {
			if i == 0 && len(patches) > 0 {
				last := &patches[len(patches)-1]
				last.Data = append(last.Data, patch.Data...)
				continue
			}
			// Copy the data, so that the frame's spare capacity can be freed.
			patches = append(patches, formats.Patch{Offset: start + patch.Offset, Data: append([]byte(nil), patch.Data...)})
		}
		crcs, start = crcs[len(item.Offsets):], start+item.Size
	}
	return patches
}
