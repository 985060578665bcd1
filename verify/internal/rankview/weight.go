package rankview

import (
	"errors"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Weight is a lazy window on stored tensors. verify.Weight, which wraps it, documents how errors and absence spread.
type Weight struct {
	shape  tensor.Shape
	dtype  tensor.DType
	window window
	err    error
}

// FromValue returns the whole of a value, such as a tensor stored in chunks or a decoded one.
func FromValue(v shard.Value) Weight {
	return FromWrapped(v, func(shard.Value) Weight { return Weight{} })
}

// FromWrapped is FromValue for a value that may be made of wrapped Weights. unwrap gives an absent one for any other value.
func FromWrapped(v shard.Value, unwrap func(shard.Value) Weight) Weight {
	return Weight{shape: v.Shape(), dtype: v.DType(), window: whole{v, unwrap}}
}

// Invalid returns a Weight that holds err.
func Invalid(err error) Weight { return Weight{err: err} }

// Absent reports whether w is the zero Weight.
func (w Weight) Absent() bool { return w.window == nil && w.err == nil }

// Err returns the first error met in making w.
func (w Weight) Err() error { return w.err }

// Shape returns nil for a Weight that is absent or holds an error.
func (w Weight) Shape() tensor.Shape { return w.shape }

// DType returns a type that holds every element.
func (w Weight) DType() tensor.DType { return w.dtype }

// Len returns the size of an axis, or 0 if there is no such axis.
func (w Weight) Len(axis int) int {
	if axis < 0 || axis >= len(w.shape) {
		return 0
	}
	return w.shape[axis]
}

// Read fills dst from a box of w, which makes a Weight a shard.Value.
func (w Weight) Read(box tensor.Box, dst tensor.Block) error {
	switch {
	case w.err != nil:
		return w.err
	case w.window == nil:
		return errors.New("the tensor is absent")
	case !box.Inside(w.shape):
		return fmt.Errorf("%v: box %v lies outside shape %v", w, box, w.shape)
	case box.Size.Elements() == 0:
		return nil
	}
	return w.window.read(box, dst)
}

// String names the file and the stored tensor that w begins in.
func (w Weight) String() string {
	if views := Views(w); len(views) > 0 {
		return views[0].String()
	}
	return "a tensor in memory"
}

// Operands returns the stored tensors beneath w, so that a value decoded from it can name them.
func (w Weight) Operands() []shard.Value {
	return lists.Map(Views(w), func(_ int, view tensor.View) shard.Value { return shard.StoredView(view) })
}

// Views returns the stored tensors that w draws on.
func Views(w Weight) []tensor.View {
	if w.window == nil {
		return nil
	}
	return w.window.views(tensor.Whole(w.shape))
}

// Narrow takes size indices of an axis, from start on.
func (w Weight) Narrow(axis, start, size int) Weight {
	if w = w.withAxis(axis); w.window == nil {
		return w
	}
	if start < 0 || size < 0 || size > w.shape[axis]-start {
		return w.invalidf("range %d:%d lies outside axis %d", start, start+size, axis)
	}
	return w.through(narrowed{w.window, axis, start}, replaced(w.shape, axis, size))
}

// Chunk takes part i of an axis that is cut into n equal parts.
func (w Weight) Chunk(axis, i, n int) Weight {
	if w = w.withAxis(axis); w.window == nil {
		return w
	}
	if n < 1 || w.shape[axis]%n != 0 {
		return w.invalidf("axis %d does not divide into %d parts", axis, n)
	}
	size := w.shape[axis] / n
	return w.Narrow(axis, i*size, size)
}

// Select takes index i of an axis, and drops that axis.
func (w Weight) Select(axis, i int) Weight {
	if w = w.Narrow(axis, i, 1); w.window == nil {
		return w
	}
	return w.through(selected{w.window, axis}, without(w.shape, axis))
}

// Step takes the indices start, start+step, ... of an axis, where start is less than step.
func (w Weight) Step(axis, start, step int) Weight {
	if w = w.withAxis(axis); w.window == nil {
		return w
	}
	if start < 0 || start >= step || w.shape[axis]%step != 0 {
		return w.invalidf("axis %d has no index %d in every %d", axis, start, step)
	}
	return w.through(stepped{w.window, axis, start, step}, replaced(w.shape, axis, w.shape[axis]/step))
}

// Transpose swaps the last two axes.
func (w Weight) Transpose() Weight {
	if w = w.withAxis(1); w.window == nil {
		return w
	}
	return w.through(transposed{w.window}, lastSwapped(w.shape))
}

// Join lays parts end to end along an axis. It is absent if they all are.
func Join(axis int, parts ...Weight) Weight {
	if !slices.ContainsFunc(parts, func(part Weight) bool { return !part.Absent() }) {
		return Weight{}
	}
	first, length := parts[0], 0
	dtype := first.dtype
	for _, part := range parts {
		switch part = part.withAxis(axis); {
		case part.err != nil:
			return part
		case part.Absent():
			return Invalid(errors.New("a tensor is stored on some ranks and missing on others"))
		case !replaced(part.shape, axis, first.shape[axis]).Equal(first.shape):
			return part.invalidf("it cannot be joined to shape %v on axis %d", first.shape, axis)
		case part.dtype != dtype:
			dtype = tensor.F32
		}
		length += part.shape[axis]
	}
	return Weight{shape: replaced(first.shape, axis, length), dtype: dtype, window: joined{slices.Clone(parts), axis}}
}

func (w Weight) through(view window, shape tensor.Shape) Weight {
	return Weight{shape: shape, dtype: w.dtype, window: view}
}

func (w Weight) withAxis(axis int) Weight {
	if w.window != nil && (axis < 0 || axis >= len(w.shape)) {
		return w.invalidf("there is no axis %d", axis)
	}
	return w
}

func (w Weight) invalidf(format string, args ...any) Weight {
	return Invalid(fmt.Errorf("%v: shape %v: %s", w, w.shape, fmt.Sprintf(format, args...)))
}
