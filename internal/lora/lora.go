// Package lora merges low-rank adapters into a model as it is read, and reads those that peft saves.
// A reader says what an adapter changes in terms of placement expressions, so fused and stacked modules
// need no code here.
package lora

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// ErrAdapter is the error of opening an adapter as if it were a model.
var ErrAdapter = errors.New("a LoRA adapter is no model")

// NoModel returns the ErrAdapter of a path. what says how it was known.
func NoModel(path, what string) error {
	return errkind.Errorf(ErrAdapter, "%s: %s belongs to a LoRA adapter, not a model; to merge it into its base: moeckpt convert BASE DST --to hf --adapter %s", path, what, path)
}

// Adapter is an open adapter. Only its headers have been read.
type Adapter struct {
	Path string
	// Format names the library that saved it, and Base is the model that it was trained on, in that library's words.
	Format, Base string
	// Rank and Alpha are the defaults, which Features may vary.
	Rank     int
	Alpha    float64
	Features []string
	Tensors  map[string]*shard.Stored
	// Modules lists the modules that have factors.
	Modules []string
	// Unsupported says why the adapter cannot be merged, though it can be described.
	Unsupported error
	// Unties says that it changes the embedding or the head, which a tied model then no longer shares.
	Unties bool
	// Changes says what it does to a model. Every tensor must be used.
	Changes func(*model.Model) ([]Change, error)
}

// Change is what an adapter does to one tensor of its framework.
type Change struct {
	// Module names the tensor in messages, and Target is what it holds: [..., out, in].
	Module string
	Target shard.Expr
	// Replacement, if set, is the whole new tensor. The other fields are then unset.
	Replacement *shard.Stored
	// Factors returns B [out, rank] and A [rank, in] for one index of the leading axes, taken as one.
	Factors func(index int) (b, a Factor)
	Rank    int
	Scale   float32
	// RoundsDelta rounds the scaled product to BF16 before it is added to weights of that type.
	RoundsDelta bool
	// Magnitudes, if set, are the norms that the rows then get, as in DoRA.
	Magnitudes shard.Value
}

// Factor is the Index-th matrix of those that Batch holds in row-major order.
type Factor struct {
	Batch shard.Value
	Index int
}

// Merge returns the model plus the adapter, whose factors it keeps in cache. The model must not be quantised.
func (a *Adapter) Merge(m *model.Model, cache *Cache) (*model.Model, error) {
	changes, err := a.Changes(m)
	if err != nil {
		return nil, err
	}
	merged := *m
	merged.Values = maps.Clone(m.Values)
	for _, c := range changes { // What is replaced may have a delta too.
		if c.Replacement != nil {
			if err := c.replace(merged.Values); err != nil {
				return nil, err
			}
		}
	}
	for i := range changes {
		if c := &changes[i]; c.Replacement == nil {
			if err := c.add(merged.Values, cache); err != nil {
				return nil, err
			}
		}
	}
	return &merged, nil
}

// errOtherModel ends the message for a module that does not fit.
var errOtherModel = errors.New("the adapter is for another model")

// NoModule returns the error for an adapter's module that the model lacks.
func NoModule(name string) error { return fmt.Errorf("the model has no %s: %w", name, errOtherModel) }

// CheckShape fails unless an adapter's tensor has the shape that the model asks for.
func CheckShape(name string, got, want tensor.Shape) error {
	if !got.Equal(want) {
		return fmt.Errorf("%s has shape %v, want %v: %w", name, got, want, errOtherModel)
	}
	return nil
}

func (c *Change) replace(values shard.Values) error {
	if err := CheckShape(c.Module, c.Replacement.Shape(), c.Target.Shape()); err != nil {
		return err
	}
	var binder shard.Binder
	if err := binder.Bind("the adapter", map[string]*shard.Stored{c.Module: c.Replacement}, []shard.Placement{{Name: c.Module, Expr: c.Target}}); err != nil {
		return err
	}
	replacements, err := binder.Values()
	for name, value := range replacements {
		if dtype := values[name].DType(); dtype.IsFloat() && value.DType().IsFloat() {
			value = shard.Cast(value, dtype)
		}
		values[name] = value
	}
	return err
}

func (c *Change) add(values shard.Values, cache *Cache) error {
	all, ok := c.Target.Rows()
	if !ok {
		return fmt.Errorf("%s is not made of whole rows of the model's matrices, so an adapter cannot be merged into it", c.Module)
	}
	byParam := map[string][]shard.Rows{}
	for _, rows := range all {
		byParam[rows.Param] = append(byParam[rows.Param], rows)
	}
	shape := c.Target.Shape()
	for _, name := range slices.Sorted(maps.Keys(byParam)) {
		base := values[name]
		if dtype := base.DType(); !dtype.IsFloat() || dtype.Size() == 1 {
			return fmt.Errorf("%s is %v in the model, and cannot be decoded to take an adapter", c.Module, dtype)
		}
		d := &delta{
			Change: c, cache: cache, runs: byParam[name], out: shape[len(shape)-2], in: shape[len(shape)-1],
			toBF16: c.RoundsDelta && base.DType() == tensor.BF16,
		}
		d.b, d.a = c.Factors(d.runs[0].First / d.out)
		values[name] = &shard.Adjusted{Value: base, Adjust: d.addTo, WholeRows: c.Magnitudes != nil, Reads: []shard.Value{d.b.Batch, d.a.Batch}}
	}
	return nil
}
