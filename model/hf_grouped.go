package model

import (
	"errors"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A rowRun is some rows of a parameter. A tensor that groups several parameters by head is a list of them.
type rowRun struct {
	role        Role
	start, rows int
}

// groupedFrom returns the tensors that begin with a parameter, if Names.ByKeyHead changes them.
func (n Names) groupedFrom(spec *Spec, p Param) (_ []Tensor, grouped bool) {
	var sections []rowRun
	d := &spec.Layer(p.Layer).DeltaNet
	switch p.Role {
	case DeltaQKV:
		sections = []rowRun{{DeltaQKV, 0, d.Keys()}, {DeltaQKV, d.Keys(), d.Keys()}, {DeltaQKV, 2 * d.Keys(), d.Values()}, {DeltaGate, 0, d.Values()}}
	case DeltaBeta:
		sections = []rowRun{{DeltaBeta, 0, d.ValueHeads}, {DeltaAlpha, 0, d.ValueHeads}}
	default:
		return nil, p.Role == DeltaGate || p.Role == DeltaAlpha
	}
	t := Tensor{Name: n.Of(spec, p), Param: p, shape: tensor.Shape{0, spec.Hidden}}
	for head := range d.KeyHeads {
		for _, section := range sections {
			rows := section.rows / d.KeyHeads
			t.runs = append(t.runs, rowRun{section.role, section.start + head*rows, rows})
			t.shape[0] += rows
		}
	}
	return []Tensor{t}, true
}

var errSpansGroups = errors.New("its rows are grouped by head, and a quantised block or a global scale would span two groups")

// groupedExpr states one part of a tensor that has runs.
func (t Tensor) groupedExpr(part schemes.Part, shape tensor.Shape) shard.Expr {
	runs := make([]shard.Expr, len(t.runs))
	for i, run := range t.runs {
		p := Param{Role: run.role, Layer: t.Param.Layer}
		whole := t.spec.Shape(p)
		held := whole
		if part.State != "" {
			held = part.Shape(whole)
		}
		// One row of a part, such as the scales, may stand for several of the weight.
		if len(held) != 2 || run.start*held[0]%whole[0] != 0 || run.rows*held[0]%whole[0] != 0 {
			return shard.Invalid(errSpansGroups)
		}
		runs[i] = shard.Slice(shard.Param(p.in(part).String(), held), 0, run.start*held[0]/whole[0], run.rows*held[0]/whole[0])
	}
	joined := shard.Concat(0, runs...)
	if joined.Err() == nil && !joined.Shape().Equal(shape) {
		return shard.Invalid(errSpansGroups)
	}
	return shard.Reshape(joined, part.Fold(shape, false))
}
