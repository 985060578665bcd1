package model

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// This file holds what adding and removing zero experts share.

// Change says what adding or removing zero experts did.
type Change struct {
	// Exact says that the model computes the same function as before. If not, Reason says why.
	Exact  bool
	Reason string
	// Params lists the parameters that were changed, added or removed.
	Params []Param
}

// router is one layer's router with its small tensors in memory.
type router struct {
	model *Model
	layer int
	moe   *MoE
	bias  []float32 // the selection bias, zeros if there is none
}

func (r *router) param(role Role) Param { return Param{Role: role, Layer: r.layer} }
func (r *router) rows() int             { return r.moe.Experts + r.moe.ZeroExperts }

// editRouters calls edit with each router of a clone of the model. Edit changes the clone's Values and
// the MoE, and returns why that was lossy, if it was.
func (m *Model) editRouters(edit func(r *router) (lossy string, err error)) (*Model, *Change, error) {
	if m.Spec == nil {
		return nil, nil, errors.New("zero experts need a known family, which says how the router works")
	}
	edited, spec, change := m.clone(), m.Spec.Clone(), &Change{}
	for layer := range len(spec.Layers) + len(spec.MTP) {
		r := &router{model: edited, layer: layer, moe: &spec.Layer(layer).MoE}
		if r.moe.Experts == 0 {
			continue
		}
		var err error
		if r.bias = make([]float32, r.rows()); r.moe.Router.SelectionBias {
			r.bias, err = r.floats(SelectionBias)
		}
		if err != nil {
			return nil, nil, err
		}
		lossy, err := edit(r)
		if err != nil {
			return nil, nil, fmt.Errorf("layer %d: %w", layer, err)
		}
		change.Reason = cmp.Or(change.Reason, lossy)
		for _, role := range []Role{RouterWeight, RouterBias, SelectionBias} {
			if edited.value(r.param(role), "") != nil {
				change.Params = append(change.Params, r.param(role))
			}
		}
	}
	if len(change.Params) == 0 {
		return nil, nil, errors.New("the model has no MoE layer")
	}
	change.Exact = change.Reason == ""
	return edited, change, edited.reshape(spec)
}

func refuseLossy(edited *Model, change *Change, err error, allowed bool, edit string) (*Model, *Change, error) {
	if err == nil && !change.Exact && !allowed {
		err = fmt.Errorf("%s would change the model's function: %s; --allow-lossy goes on regardless", edit, change.Reason)
	}
	if err != nil {
		return nil, nil, err
	}
	return edited, change, nil
}

// regroup keeps the size of the router's groups after its rows have changed in number. If that cannot
// be, it keeps their number, or else lifts the limit.
func (r *router) regroup(rowsBefore int) {
	spec, rows := &r.moe.Router, r.rows()
	switch {
	case spec.Groups == 0:
	case rows%(rowsBefore/spec.Groups) == 0:
		spec.Groups = rows / (rowsBefore / spec.Groups)
		spec.TopGroups = min(spec.TopGroups, spec.Groups)
	case rows%spec.Groups != 0:
		spec.Groups, spec.TopGroups = 0, 0
	}
}

// decimal rounds off the error of one multiplication or division, so that a factor which came from
// a config returns to the same number.
func decimal(x float64) float64 {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'g', 15, 64), 64)
	return rounded
}

func (r *router) tensor(role Role) (shard.Value, error) {
	if value := r.model.value(r.param(role), ""); value != nil {
		return value, nil
	}
	return nil, fmt.Errorf("the %s is quantised; convert the model with --dtype bf16 first", role)
}

// floats reads one of the router's tensors, which are small.
func (r *router) floats(role Role) ([]float32, error) {
	value, err := r.tensor(role)
	if err != nil {
		return nil, err
	}
	return loadFloats(value)
}

func loadFloats(value shard.Value) ([]float32, error) {
	block, err := shard.Load(value, tensor.F32)
	if err != nil {
		return nil, err
	}
	floats := make([]float32, block.Shape.Elements())
	_, err = binary.Decode(block.Data, binary.LittleEndian, floats)
	return floats, err
}

func floatBlock(floats []float32, shape tensor.Shape) tensor.Block {
	data, _ := binary.Append(nil, binary.LittleEndian, floats) // a slice of floats cannot fail
	return tensor.BlockOf(data, tensor.F32, shape)
}

// meanRow returns the mean of the first rows of the router's weight or its logit bias.
func (r *router) meanRow(role Role, rows int) ([]float32, error) {
	all, err := r.floats(role)
	if err != nil {
		return nil, err
	}
	sums := make([]float64, len(all)/r.rows())
	for i, x := range all[:rows*len(sums)] {
		sums[i%len(sums)] += float64(x)
	}
	return mapped(sums, func(sum float64) float32 { return float32(sum / float64(rows)) }), nil
}

func (r *router) compose(role Role, e shard.Expr, operands shard.Values) (err error) {
	r.model.Values[r.param(role).String()], err = shard.Compose(e, operands)
	return err
}

func (r *router) setBias(bias []float32) {
	r.moe.Router.SelectionBias = true
	r.model.Values[r.param(SelectionBias).String()] = shard.Constant(floatBlock(bias, tensor.Shape{len(bias)}))
}
