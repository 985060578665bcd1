package torchzip

import (
	"errors"
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/tensor"
)

var (
	rebuildV2          = pickle.Global{Module: "torch._utils", Name: "_rebuild_tensor_v2"}
	rebuildV3          = pickle.Global{Module: "torch._utils", Name: "_rebuild_tensor_v3"}
	parameter          = pickle.Global{Module: "torch._utils", Name: "_rebuild_parameter"}
	parameterWithState = pickle.Global{Module: "torch._utils", Name: "_rebuild_parameter_with_state"}
	rebuildFromType    = pickle.Global{Module: "torch._tensor", Name: "_rebuild_from_type_v2"}
	plainTensor        = pickle.Global{Module: "torch", Name: "Tensor"}
	untypedStorage     = pickle.Global{Module: "torch.storage", Name: "UntypedStorage"}
)

const (
	storageTag    = "storage"
	maxStorageKey = 255
)

// storedTensor is what the pickle says of a tensor.
type storedTensor struct {
	entry       string
	storageSize int64 // in bytes
	dtype       tensor.DType
	offset      int
	shape       tensor.Shape
	strides     []int
}

// recognise turns a call that makes a tensor into a storedTensor, and leaves other values alone.
func recognise(value any) (any, error) {
	call, ok := value.(*pickle.Object)
	if !ok {
		return value, nil
	}
	function, _ := call.Class.(pickle.Global)
	args := call.Args
	if function == rebuildFromType && len(args) == 4 && args[1] == plainTensor { // a tensor with attributes
		function, _ = args[0].(pickle.Global)
		args, _ = args[2].(pickle.Tuple)
	}
	switch {
	case function == rebuildV2 || function == rebuildV3:
		return parseTensor(function, args)
	case (function == parameter || function == parameterWithState) && len(args) > 0:
		return args[0], nil
	case strings.HasPrefix(function.Module, "torch._") && strings.HasPrefix(function.Name, "_rebuild"):
		return nil, fmt.Errorf("holds a tensor made by %.80q; only plain, dense tensors can be read", function)
	}
	return value, nil
}

var errTensorArgs = errors.New("holds a tensor whose description is malformed")

func parseTensor(function pickle.Global, args pickle.Tuple) (t storedTensor, err error) {
	required := 6
	if function == rebuildV3 {
		required++
	}
	if len(args) < required {
		return t, errTensorArgs
	}
	if t, err = parseStorage(args[0]); err != nil {
		return t, err
	}
	if function == rebuildV3 {
		dtype, _ := args[6].(pickle.Global)
		if t.dtype, err = torchtype.Parse(dtype.Module, dtype.Name); err != nil {
			return t, err
		}
	}
	if len(args) > required && args[required] != nil {
		return t, errors.New("holds a lazily negated or conjugated tensor; save a clone of it")
	}
	offset, okOffset := args[1].(int)
	shape, okShape := pickle.AsInts(args[2])
	strides, okStrides := pickle.AsInts(args[3])
	if !okOffset || !okShape || !okStrides || len(shape) != len(strides) {
		return t, errTensorArgs
	}
	t.offset, t.shape, t.strides = offset, shape, strides
	return t, t.checkBounds()
}

func parseStorage(value any) (t storedTensor, err error) {
	persistent, _ := value.(pickle.PersistentID)
	id, _ := persistent.ID.(pickle.Tuple)
	if len(id) != 5 || id[0] != storageTag {
		return t, errTensorArgs
	}
	class, _ := id[1].(pickle.Global)
	key, okKey := id[2].(string)
	count, okCount := id[4].(int)
	if !okKey || len(key) > maxStorageKey || !okCount || (tensor.Shape{count}).Check() != nil {
		return t, errTensorArgs
	}
	if t.dtype = tensor.U8; class != untypedStorage {
		t.dtype, err = torchtype.Parse(class.Module, class.Name)
	}
	t.entry, t.storageSize = storagePrefix+key, int64(count*t.dtype.Size())
	return t, err
}

// checkBounds requires the tensor to lie in its storage. It resets any offset or stride that addresses
// no element, so that later arithmetic cannot overflow.
func (t *storedTensor) checkBounds() error {
	if err := t.shape.Check(); err != nil {
		return err
	}
	if t.shape.Elements() == 0 {
		t.offset, t.strides = 0, t.shape.Strides()
		return nil
	}
	count := int(t.storageSize) / t.dtype.Size()
	inside := t.offset >= 0 && t.offset < count
	room := count - 1 - t.offset
	for axis, n := range t.shape {
		stride := t.strides[axis]
		if n == 1 && stride > count {
			t.strides[axis] = 0
		}
		inside = inside && stride >= 0 && (n == 1 || stride <= room/(n-1))
		room -= (n - 1) * stride
	}
	if !inside {
		return fmt.Errorf("a tensor of shape %v, strides %v and offset %d reaches outside the %d elements of %q",
			t.shape, t.strides, t.offset, count, t.entry)
	}
	return nil
}

func (t *storedTensor) view(f tensor.File, where *tensor.Storage) (tensor.View, error) {
	if where.Size != t.storageSize {
		return tensor.View{}, fmt.Errorf("zip entry %q has %d bytes, want %d", t.entry, where.Size, t.storageSize)
	}
	view := tensor.View{
		Info:    tensor.Info{DType: t.dtype, Shape: t.shape},
		File:    f,
		Offset:  where.Offset + int64(t.offset*t.dtype.Size()),
		Strides: t.strides,
	}
	if where.CRC32 != 0 {
		view.Storage = where
	}
	return view, nil
}
