// Package dcp reads the headers of a PyTorch distributed checkpoint, and lays out new ones.
//
// A checkpoint is a directory of data files, usually named __RANK_N.distcp, and an index named
// .metadata. A data file is a run of items with nothing between them, each a complete torch.save
// zip. An item is either a chunk, which is a box of a tensor saved as one bare tensor, or an
// object, which is any value.
//
// The index is a pickle of a torch.distributed.checkpoint.metadata.Metadata. Two of its attributes
// matter, and the others are ignored:
//
//	state_dict_metadata  key -> BytesStorageMetadata{}, for an object, or
//	                            TensorStorageMetadata{properties, size, chunks: [{offsets, sizes}]}
//	storage_data         MetadataIndex{fqn, offset} -> _StorageInfo{relative_path, offset, length}
//
// The fqn is the key, and the offset is a chunk's offsets; an object has none. Sizes and offsets
// are torch.Size tuples. The state of the properties is a tuple that starts with the dtype. A
// _StorageInfo with transform_descriptors points to encoded bytes, and is refused.
//
// Nothing in the format makes a tensor's chunks cover it, or keeps them apart: a reader must check.
package dcp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/moeckpt/moeckpt/formats/internal/input"
	raw "github.com/moeckpt/moeckpt/formats/internal/rawpickle"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/tensor"
)

// MetadataName is the name of the index.
const MetadataName = ".metadata"

const (
	parseBudget = 704 << 20 // bytes of memory for the index and its graph together
	maxItems    = 1 << 20   // chunks and keys together
)

// Metadata lists what a checkpoint holds, in the order of its index.
type Metadata struct {
	Tensors []*Tensor
	Objects []Object
}

// Tensor is a whole tensor and the chunks that store it. Chunks with no elements are left out.
type Tensor struct {
	tensor.Info
	Chunks []Chunk
}

// Chunk is a stored part of a tensor.
type Chunk struct {
	Box tensor.Box
	Location
}

// Object is a stored value that is not a tensor.
type Object struct {
	Name string
	Location
}

// Location is where an item is stored.
type Location struct {
	Path           string // relative to the index, and never outside its directory
	Offset, Length int64
}

// ReadMetadata parses and checks an index. It opens no data file.
func ReadMetadata(f tensor.File) (*Metadata, error) {
	m, err := readMetadata(f)
	if err != nil {
		return nil, input.Explain(f, input.Pickle, err)
	}
	return m, nil
}

func readMetadata(f tensor.File) (*Metadata, error) {
	if f.Size() > raw.MaxSize {
		return nil, fmt.Errorf("has %d bytes; the limit is %d", f.Size(), raw.MaxSize)
	}
	data := make([]byte, f.Size())
	if err := input.ReadAt(f, data, 0); err != nil {
		return nil, err
	}
	root, err := raw.Parse(data, parseBudget-len(data))
	if err != nil {
		return nil, err
	}
	keys, storage := attribute(root, "state_dict_metadata"), attribute(root, "storage_data")
	if keys.Kind() != raw.Dict || storage.Kind() != raw.Dict {
		return nil, errors.New("not a checkpoint's index: it lacks state_dict_metadata or storage_data")
	}
	if max(keys.Len(), storage.Len())/2 > maxItems {
		return nil, errTooMany
	}
	p := indexParser{keys: map[string]int{}, paths: map[string]string{}, wanted: make(map[string]*Location, storage.Len()/2)}
	// Pointers into Objects are taken, so it must not grow.
	p.Objects = make([]Object, 0, keys.Len()/2)
	if err := eachEntry(keys, p.addKey); err != nil {
		return nil, err
	}
	if err := eachEntry(storage, p.addLocation); err != nil {
		return nil, err
	}
	return &Metadata{p.Tensors, p.Objects}, p.checkLocated()
}

var errTooMany = fmt.Errorf("has over %d chunks and keys, which is the limit", maxItems)

type indexParser struct {
	Metadata
	items   int
	keys    map[string]int       // numbered in order
	wanted  map[string]*Location // by itemID
	paths   map[string]string    // those already checked
	scratch []byte
	start   []int
}

// itemID identifies an object or a chunk. The result is valid until the next call.
func (p *indexParser) itemID(key int, start []int) []byte {
	p.scratch = binary.AppendUvarint(p.scratch[:0], uint64(key))
	for _, n := range start {
		p.scratch = binary.AppendUvarint(p.scratch, uint64(n))
	}
	return p.scratch
}

func (p *indexParser) addKey(key, value raw.Node) error {
	name, ok := text(key)
	if _, repeated := p.keys[string(name)]; !ok || repeated {
		return fmt.Errorf("key %.200q is listed twice, or is not a string of up to %d bytes", key.Text(), maxNameSize)
	}
	if p.items += 1 + attribute(value, "chunks").Len(); p.items > maxItems {
		return errTooMany
	}
	number, t := len(p.keys), &Tensor{Info: tensor.Info{Name: string(name)}}
	p.keys[t.Name] = number
	if class, _, _ := value.Object(); string(class.At(1).Text()) == "BytesStorageMetadata" {
		p.Objects = append(p.Objects, Object{Name: t.Name})
		p.wanted[string(p.itemID(number, nil))] = &p.Objects[len(p.Objects)-1].Location
		return nil
	}
	if err := t.parse(value); err != nil {
		return fmt.Errorf("%q: %w", name, err)
	}
	p.Tensors = append(p.Tensors, t)
	for i := range t.Chunks {
		before := len(p.wanted)
		p.wanted[string(p.itemID(number, t.Chunks[i].Box.Start))] = &t.Chunks[i].Location
		if len(p.wanted) == before {
			return fmt.Errorf("%q: two chunks start at %v", name, t.Chunks[i].Box.Start)
		}
	}
	return nil
}

func (t *Tensor) parse(n raw.Node) (err error) {
	shape, ok := appendSize(nil, attribute(n, "size"))
	chunks := attribute(n, "chunks")
	if !ok || chunks.Kind() != raw.List {
		return errors.New("is neither an object nor a tensor with a size and chunks")
	}
	t.Shape = shape
	if err := t.Shape.Check(); err != nil {
		return err
	}
	if t.DType, err = parseDType(attribute(n, "properties")); err != nil {
		return err
	}
	t.Chunks = make([]Chunk, 0, chunks.Len())
	ints := make([]int, 0, 2*len(shape)*chunks.Len())
	for i := range chunks.Len() {
		start, okStart := appendSize(ints[len(ints):], attribute(chunks.At(i), "offsets"))
		size, okSize := appendSize(start[len(start):], attribute(chunks.At(i), "sizes"))
		box := tensor.Box{Start: start[:len(start):len(start)], Size: size[:len(size):len(size)]}
		if okSize && box.Size.Check() == nil && box.Size.Elements() == 0 {
			continue
		}
		if !okStart || !okSize || !box.Inside(t.Shape) {
			return fmt.Errorf("a chunk of shape %v at %v is not inside the shape %v", size, start, t.Shape)
		}
		ints = ints[:len(ints)+2*len(shape)]
		t.Chunks = append(t.Chunks, Chunk{Box: box})
	}
	return nil
}

func parseDType(properties raw.Node) (tensor.DType, error) {
	_, _, state := properties.Object()
	dtype := state.At(0)
	module, _ := text(dtype.At(0))
	name, _ := text(dtype.At(1))
	return torchtype.Parse(string(module), string(name))
}

func (p *indexParser) addLocation(index, info raw.Node) (err error) {
	name, _ := text(attribute(index, "fqn"))
	number, known := p.keys[string(name)]
	p.start, _ = appendSize(p.start[:0], attribute(index, "offset"))
	where := p.wanted[string(p.itemID(number, p.start))]
	if !known || where == nil {
		return nil // such as an empty chunk's
	}
	if where.Path != "" {
		return fmt.Errorf("%q: one item is stored in two places", name)
	}
	if *where, err = p.parseLocation(info); err != nil {
		return fmt.Errorf("%q: %w", name, err)
	}
	return nil
}

func (p *indexParser) parseLocation(info raw.Node) (Location, error) {
	if transforms := attribute(info, "transform_descriptors"); transforms.Len() > 0 {
		return Location{}, fmt.Errorf("is encoded with %.80q (transform_descriptors); save the checkpoint without extensions", transforms.At(0).Text())
	}
	path, okPath := text(attribute(info, "relative_path"))
	offset, okOffset := attribute(info, "offset").Int()
	length, okLength := attribute(info, "length").Int()
	if !okPath || !okOffset || !okLength || offset < 0 || length < 0 || offset+length < 0 {
		return Location{}, errors.New("its location needs a relative_path, an offset and a length")
	}
	if p.paths[string(path)] == "" {
		name := string(path)
		if err := checkPath(name); err != nil {
			return Location{}, err
		}
		p.paths[name] = name
	}
	return Location{p.paths[string(path)], int64(offset), int64(length)}, nil
}

func checkPath(path string) error {
	if !filepath.IsLocal(path) {
		return fmt.Errorf("the path %q leads outside the checkpoint's directory", path)
	}
	return nil
}

func (m *Metadata) checkLocated() error {
	for _, t := range m.Tensors {
		for _, chunk := range t.Chunks {
			if chunk.Path == "" {
				return fmt.Errorf("%q: chunk %v is stored nowhere", t.Name, chunk.Box)
			}
		}
	}
	for _, object := range m.Objects {
		if object.Path == "" {
			return fmt.Errorf("%q: is stored nowhere", object.Name)
		}
	}
	return nil
}
