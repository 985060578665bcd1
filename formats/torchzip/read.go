// Package torchzip reads the headers of the files that torch.save writes, and lays out new ones.
//
// A file is a zip whose entries are stored, never compressed, under one folder of any name:
//
//	data.pkl    a pickle of the saved value
//	data/KEY    the bytes of one storage
//	byteorder   "little"; absent from old files
//	version     "3\n"
//
// In the pickle a storage is the persistent id ("storage", torch.BFloat16Storage, KEY, device,
// elements), and a tensor is the call torch._utils._rebuild_tensor_v2(storage, offset, shape,
// strides, requires_grad, hooks), counting in elements. Tensors may share a storage. Dtypes that
// have no storage class, such as FP8, use an untyped storage and _rebuild_tensor_v3, which takes
// the dtype next.
//
// Each entry is a local header and then the data, which an extra field "FB" in that header pads to
// a multiple of 64 bytes. The central directory follows the last entry; sizes and CRCs are taken
// from there, since torch leaves them zero in the local headers. A size or offset that does not fit
// 32 bits is 0xFFFFFFFF, and its value is in a zip64 extra field. The file closes with a zip64 end
// record, a locator for it, and the classic end record.
package torchzip

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/moeckpt/moeckpt/formats/internal/input"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	pickleEntry               = "data.pkl"
	storagePrefix             = "data/"
	byteOrderEntry, byteOrder = "byteorder", "little"
	versionEntry, version     = "version", "3\n"

	maxDirectorySize = 64 << 20
	maxTensorHeader  = 2048 // for the pickle, and for the directory, of a zip of one tensor
)

// Read returns the saved value in the types of package pickle, with each tensor as a tensor.View.
// A view in a dict is named by its key. No tensor data is read.
func Read(f tensor.File) (any, error) {
	root, err := read(f, 0, f.Size(), recognise)
	if err != nil {
		return nil, input.Explain(f, input.TorchZip, err)
	}
	return root, nil
}

// ReadRange is Read for a zip that takes only part of a file.
func ReadRange(f tensor.File, offset, size int64) (any, error) {
	root, err := read(f, offset, size, recognise)
	return root, rangeError(f, offset, err)
}

func rangeError(f tensor.File, offset int64, err error) error {
	if err == nil {
		return nil
	}
	return input.Explain(f, input.TorchZip, fmt.Errorf("item at byte %d: %w", offset, err))
}

func read(f tensor.File, offset, size int64, recognise func(any) (any, error)) (any, error) {
	var a archive
	if err := a.open(f, offset, size, maxDirectorySize); err != nil {
		return nil, err
	}
	program, err := a.load(pickleEntry, pickle.MaxSize)
	if err != nil {
		return nil, err
	}
	if size == f.Size() {
		a.expectHeaders()
	}
	storages := map[string]*tensor.Storage{}
	return pickle.DecodeWith(bytes.Clone(program), func(value any) (any, error) {
		if dict, ok := value.(*pickle.Dict); ok {
			nameViews(dict)
		}
		value, err := recognise(value)
		t, isTensor := value.(storedTensor)
		if err != nil || !isTensor {
			return value, err
		}
		if storages[t.entry] == nil {
			where, err := a.locate(t.entry)
			if err != nil {
				return nil, err
			}
			storages[t.entry] = &where
		}
		return t.view(f, storages[t.entry])
	})
}

func nameViews(dict *pickle.Dict) {
	for i, e := range dict.Entries {
		if view, ok := e.Value.(tensor.View); ok {
			view.Name, _ = e.Key.(string)
			dict.Entries[i].Value = view
		}
	}
}

// TensorReader reads many zips of one bare tensor each, in two small reads apiece, or one if a
// zip follows the last in its file. The zero value is ready for use by one goroutine.
type TensorReader struct {
	archive archive
	known   map[string]storedTensor // by pickle: most zips repeat one of a few
}

// Read is ReadRange for a zip of one tensor. Views may share their Shape and Strides.
func (r *TensorReader) Read(f tensor.File, offset, size int64) (tensor.View, error) {
	view, err := r.read(f, offset, size)
	return view, rangeError(f, offset, err)
}

func (r *TensorReader) read(f tensor.File, offset, size int64) (tensor.View, error) {
	if err := r.archive.open(f, offset, size, maxTensorHeader); err != nil {
		return tensor.View{}, err
	}
	program, err := r.archive.load(pickleEntry, maxTensorHeader)
	if err != nil {
		return tensor.View{}, err
	}
	t, err := r.decode(program)
	if err != nil {
		return tensor.View{}, err
	}
	where, err := r.archive.locate(t.entry)
	if err != nil {
		return tensor.View{}, err
	}
	return t.view(f, &where)
}

func (r *TensorReader) decode(program []byte) (storedTensor, error) {
	const maxKnown = 1024
	if t, ok := r.known[string(program)]; ok {
		return t, nil
	}
	root, err := pickle.DecodeWith(program, recognise)
	if err != nil {
		return storedTensor{}, err
	}
	t, ok := root.(storedTensor)
	if !ok {
		return storedTensor{}, errors.New("is not a tensor")
	}
	if r.known == nil || len(r.known) == maxKnown {
		r.known = map[string]storedTensor{}
	}
	r.known[string(program)] = t
	return t, nil
}
