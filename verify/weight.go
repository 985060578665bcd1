package verify

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// Weight is a lazy window on stored tensors that remembers where they lie. Its operations are those
// with which a framework takes its parameters apart, and share no code with the placement algebra.
//
// An operation that cannot be applied returns a Weight that holds the error, and so does every
// Weight made from that one. The zero Weight is absent, and stays absent under every operation, so
// an optional bias can be cut up like its matrix.
//
// It is a shard.Value. It also has Absent, Err (the first error met in making it), Len (the size of an axis,
// or 0 if there is no such axis) and String (the stored tensor that it begins in).
type Weight struct{ window }

type window = rankview.Weight

// FromView returns the whole of a stored tensor.
func FromView(view tensor.View) Weight { return FromValue(shard.StoredView(view)) }

// FromValue returns the whole of a value, such as a tensor stored in chunks or a decoded one.
func FromValue(v shard.Value) Weight { return Weight{rankview.FromWrapped(v, unwrap)} }

func unwrap(v shard.Value) window {
	w, _ := v.(Weight)
	return w.window
}

// Invalid returns a Weight that holds err.
func Invalid(err error) Weight { return Weight{rankview.Invalid(err)} }

// Narrow takes size indices of an axis, from start on.
func (w Weight) Narrow(axis, start, size int) Weight {
	return Weight{w.window.Narrow(axis, start, size)}
}

// Chunk takes part i of an axis that is cut into n equal parts.
func (w Weight) Chunk(axis, i, n int) Weight { return Weight{w.window.Chunk(axis, i, n)} }

// Select takes index i of an axis, and drops that axis.
func (w Weight) Select(axis, i int) Weight { return Weight{w.window.Select(axis, i)} }

// Step takes the indices start, start+step, ... of an axis, where start is less than step.
func (w Weight) Step(axis, start, step int) Weight { return Weight{w.window.Step(axis, start, step)} }

// Transpose swaps the last two axes.
func (w Weight) Transpose() Weight { return Weight{w.window.Transpose()} }

// Join lays parts end to end along an axis. It is absent if they all are.
func Join(axis int, parts ...Weight) Weight { return Weight{rankview.Join(axis, windows(parts)...)} }

func windows(weights []Weight) []window {
	return lists.Map(weights, func(_ int, w Weight) window { return w.window })
}
