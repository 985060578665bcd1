package model

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Presence says whether a Hugging Face checkpoint must have a tensor.
type Presence int

// The kinds of Presence.
const (
	Required Presence = iota
	// Copy usually repeats another tensor, and a checkpoint may lack it. See Copies.
	Copy
	// TiedCopy is the head of a tied model. It is not written, but a checkpoint may have it.
	TiedCopy
	// Unused is allocated by transformers and read by nothing. It is written as zeros.
	Unused
)

// Tensor is one Hugging Face tensor of an architecture.
type Tensor struct {
	Name     string
	Presence Presence
	// Param is the first parameter that it holds; for an Unused tensor, one that is stored alike.
	Param Param

	spec  *Spec
	shape tensor.Shape // if it is not that of Param
	asRow bool         // a vector that is stored as [1, n]
	form  ExpertForm
	// A stacked tensor holds these roles of every expert, then the padding of so many more.
	roles   []Role
	padding int
	// A grouped tensor holds these runs of rows.
	runs []rowRun
}

// Tensors yields the tensors of an architecture, layer by layer.
func (n Names) Tensors(spec *Spec) iter.Seq[Tensor] {
	n = n.For(spec)
	return func(yield func(Tensor) bool) {
		for p := range spec.Params() {
			for _, t := range n.tensorsFrom(spec, p) {
				if t.spec = spec; !yield(t) {
					return
				}
			}
		}
	}
}

// tensorsFrom returns the tensors that begin with a parameter, and the copies that follow them.
func (n Names) tensorsFrom(spec *Spec, p Param) []Tensor {
	if p.Role.OfExpert() && n.ExpertsAt(p.Layer) != PerExpert {
		return n.stackedFrom(spec, p)
	}
	if n.ByKeyHead {
		if tensors, grouped := n.groupedFrom(spec, p); grouped {
			return tensors
		}
	}
	tensors := []Tensor{{Name: n.Of(spec, p), Param: p, asRow: n.SelectionBiasAsRow && p.Role == SelectionBias}}
	switch moe := &spec.Layer(p.Layer).MoE; {
	case p.Role == Embedding && spec.Tied:
		tensors = append(tensors, n.tiedHead(spec))
	case p.Role == MTPProjection:
		tensors = append(tensors, n.mtpCopies(spec, p.Layer)...)
	case n.EmptyShared && p.Role == MLPNorm && moe.Experts > 0 && moe.Shared == 0:
		empty := func(role Role, shape ...int) Tensor {
			return Tensor{Name: n.Of(spec, Param{Role: role, Layer: p.Layer}), Param: p, Presence: Unused, shape: shape}
		}
		tensors = append(tensors, empty(SharedGate, 0, spec.Hidden), empty(SharedUp, 0, spec.Hidden), empty(SharedDown, spec.Hidden, 0))
		if n.EmptySharedScale {
			tensors = append(tensors, empty(SharedScale, 1, spec.Hidden))
		}
	case n.ZeroExpertRows && (p.Role == Gate || p.Role == Up) && p.Expert == moe.Experts-1:
		for zero := range moe.ZeroExperts {
			name := n.Of(spec, Param{Role: p.Role, Layer: p.Layer, Expert: moe.Experts + zero})
			tensors = append(tensors, Tensor{Name: name, Param: p, Presence: Unused})
		}
	}
	return tensors
}

func (n Names) stackedFrom(spec *Spec, p Param) []Tensor {
	moe := &spec.Layer(p.Layer).MoE
	t := Tensor{Param: p, form: n.Experts, roles: []Role{p.Role}}
	switch {
	case p.Expert > 0:
		return nil
	case p.Role == Gate:
		t.Name, t.roles = "gate_up_proj", []Role{Gate, Up}
		if n.ZeroExpertRows {
			t.padding = moe.ZeroExperts
		}
	case p.Role == GateBias:
		t.Name, t.roles = "gate_up_proj_bias", []Role{GateBias, UpBias}
	case p.Role == Down:
		t.Name = "down_proj"
	case p.Role == DownBias:
		t.Name = "down_proj_bias"
	case moe.Activation.Gated():
		return nil
	case p.Role == Up:
		t.Name = "up_proj"
	default:
		t.Name = "up_proj_bias"
	}
	t.Name = n.ExpertModule(p.Layer) + t.Name
	return []Tensor{t}
}

// PlacementsIn states what the tensor holds: one placement for each part of a scheme, or just one if that is nil.
func (t Tensor) PlacementsIn(scheme schemes.Scheme) []shard.Placement {
	shape := t.shape
	if shape == nil {
		shape = t.spec.Shape(t.Param)
	}
	if scheme == nil {
		return []shard.Placement{{Name: t.Name, Expr: t.expr(schemes.Part{}, shape, false)}}
	}
	err := schemes.CheckShape(scheme, shape)
	if err == nil && t.form == Interleaved && len(t.roles) > 1 && schemes.Tile(scheme, shape)[0] > 1 {
		err = fmt.Errorf("%v blocks cannot hold interleaved gate and up rows; use the layout hf-fused", scheme)
	}
	return lists.Convert(scheme.Parts(), func(part schemes.Part) shard.Placement {
		if err != nil {
			return shard.Placement{Name: part.Name(t.Name), Expr: shard.Invalid(err)}
		}
		return shard.Placement{Name: part.Name(t.Name), Expr: t.expr(part, part.Shape(shape), schemes.Packed(scheme))}
	})
}

// expr states one part of the tensor, given its shape in each parameter. The zero Part is the weight itself.
func (t Tensor) expr(part schemes.Part, shape tensor.Shape, packed bool) shard.Expr {
	leaf := func(p Param) shard.Expr { return shard.Param(p.in(part).String(), shape) }
	switch {
	case t.Presence == Unused:
		return shard.Zeros(part.Fold(shape, false))
	case t.runs != nil:
		return t.groupedExpr(part, shape)
	case t.asRow:
		return shard.Stack(leaf(t.Param))
	case t.form == PerExpert:
		return shard.Reshape(leaf(t.Param), part.Fold(shape, false))
	}
	experts := make([]shard.Expr, t.spec.Layer(t.Param.Layer).MoE.Experts)
	for expert := range experts {
		roles := lists.Convert(t.roles, func(role Role) shard.Expr { return leaf(Param{Role: role, Layer: t.Param.Layer, Expert: expert}) })
		joined := shard.Concat(0, roles...)
		if t.form == Interleaved && len(roles) > 1 {
			joined = shard.Interleave(0, roles...)
		}
		if t.form != Fused && !packed && len(shape) == 2 {
			joined = shard.Transpose(joined)
		}
		experts[expert] = shard.Reshape(joined, part.Fold(joined.Shape(), true))
	}
	if t.padding > 0 {
		experts = append(experts, slices.Repeat([]shard.Expr{shard.Zeros(experts[0].Shape())}, t.padding)...)
	}
	return shard.Stack(experts...)
}

// Placements states the Hugging Face tensors that hold the model, the carried ones last.
func (m *Model) Placements(names Names) ([]shard.Placement, error) {
	var placements []shard.Placement
	if m.Spec != nil {
		schemeOf, tensors := m.schemeFinder(), slices.Collect(names.Tensors(m.Spec))
		byTensor, err := workers.Collect(context.Background(), cores.Count(), len(tensors), func(i int) ([]shard.Placement, error) {
			if !m.writes(tensors[i]) {
				return nil, nil
			}
			scheme, err := schemeOf(tensors[i].Param)
			return m.placementsOf(tensors[i], scheme), err
		})
		if err != nil {
			return nil, err
		}
		placements = slices.Concat(byTensor...)
	}
	for _, name := range m.Carried {
		placements = append(placements, shard.Placement{Name: name, Expr: shard.Param(name, m.Values[name].Shape())})
	}
	return placements, nil
}

// placementsOf gives an unused tensor, which is all zeros, the types of the parameter that it resembles.
func (m *Model) placementsOf(t Tensor, scheme schemes.Scheme) []shard.Placement {
	placements := t.PlacementsIn(scheme)
	for i := 0; t.Presence == Unused && i < len(placements); i++ {
		like := t.Param
		if scheme != nil {
			like = like.in(scheme.Parts()[i])
		}
		placements[i].DType = dtypeOf(m.Values[like.String()])
	}
	return placements
}

func (m *Model) value(p Param, state State) shard.Value {
	p.State = state
	return m.Values[p.String()]
}

// Flatten returns the model as a plain state dict under its published Hugging Face names.
func (m *Model) Flatten() (*Model, error) {
	if m.Spec == nil {
		return m, nil
	}
	config, err := ConfigFor(m.Spec, m.Config)
	if err != nil {
		return nil, err
	}
	names, _ := config.Names() // ConfigFor has found the family
	placements, err := m.Placements(m.Published(names))
	if err != nil {
		return nil, err
	}
	flat := &Model{Config: config, Values: shard.Values{}, Unknown: m.Unknown}
	for _, p := range placements {
		if p.DType != 0 {
			flat.Values[p.Name] = repeated(tensor.NewBlock(p.DType, tensor.Shape{}), p.Expr.Shape())
		} else if flat.Values[p.Name], err = shard.Compose(p.Expr, m.Values); err != nil {
			return nil, fmt.Errorf("%s: %w", p.Name, err)
		}
		flat.Carried = append(flat.Carried, p.Name)
	}
	return flat, nil
}

// repeated returns a value of a shape whose leading axes repeat block.
func repeated(block tensor.Block, shape tensor.Shape) shard.Value {
	block.Strides = append(make([]int, len(shape)-len(block.Shape)), block.Strides...)
	block.Shape = shape
	return shard.Constant(block)
}
