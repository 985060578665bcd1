package torchzip

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/tensor"
)

// Tensor stands for the tensor with this index, in a value given to Image.
type Tensor int

// Image lays out a file that torch.load reads as root, which is a value for pickle.Encode that
// holds a Tensor for each of tensors. Each gets a storage of its own.
func Image(root any, tensors []tensor.Info) (formats.Image, error) {
	if len(tensors) > maxEntries-smallEntries {
		return formats.Image{}, fmt.Errorf("%d tensors are too many for one zip; the limit is %d entries", len(tensors), maxEntries)
	}
	sizes := make([]int64, len(tensors))
	for i, t := range tensors {
		if err := checkNew(t); err != nil {
			return formats.Image{}, fmt.Errorf("%q: %w", t.Name, err)
		}
		sizes[i] = t.Size()
	}
	used := make([]bool, len(tensors))
	program, err := pickle.EncodeWith(root, func(value any) (any, error) {
		i, ok := value.(Tensor)
		if !ok {
			return nil, fmt.Errorf("cannot save a %T", value)
		}
		if i < 0 || int(i) >= len(tensors) {
			return nil, fmt.Errorf("cannot save tensor %d of %d", i, len(tensors))
		}
		used[i] = true
		return rebuildCall(int(i), tensors[i]), nil
	})
	if err != nil {
		return formats.Image{}, err
	}
	if i := slices.Index(used, false); i >= 0 {
		return formats.Image{}, fmt.Errorf("%q: is not in the value to be saved", tensors[i].Name)
	}
	return contents{program, sizes}.image(), nil
}

func checkNew(t tensor.Info) error {
	if t.DType == 0 {
		return errors.New("has no dtype")
	}
	return t.Shape.Check()
}

func rebuildCall(index int, t tensor.Info) *pickle.Object {
	class, count := pickle.Global{Module: "torch", Name: torchtype.Storage(t.DType)}, t.Shape.Elements()
	untyped := class.Name == ""
	if untyped {
		class, count = untypedStorage, int(t.Size())
	}
	storage := pickle.PersistentID{ID: pickle.Tuple{storageTag, class, strconv.Itoa(index), "cpu", count}}
	args := pickle.Tuple{storage, 0, tuple(t.Shape), tuple(t.Shape.Strides()), false, pickle.OrderedDict(nil)}
	if untyped {
		return &pickle.Object{Class: rebuildV3, Args: append(args, pickle.Global{Module: "torch", Name: torchtype.Name(t.DType)})}
	}
	return &pickle.Object{Class: rebuildV2, Args: args}
}

func tuple(ints []int) pickle.Tuple {
	items := make(pickle.Tuple, len(ints))
	for i, n := range ints {
		items[i] = n
	}
	return items
}
