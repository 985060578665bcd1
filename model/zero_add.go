package model

import (
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A zero expert owns one router row and returns its input. New ones leave the function unchanged
// only if they never win and the real experts' scores stay as they are, and what that takes depends
// on the router. Rows of zeros alone never do: their logit of 0 often wins.

// ZeroOptions are the choices of AddZeroExperts.
type ZeroOptions struct {
	// Bias, if set, is the new experts' selection bias, or their logit bias in a router that has only
	// that. It makes them live at once, which is lossy.
	Bias *float64
	// AllowLossy goes on where the function would change.
	AllowLossy bool
}

// recipe is a way of adding router rows that never win.
type recipe int

const (
	// lowBias gives mean rows a selection bias below every score. It suits a router whose weights do
	// not depend on the rows left unchosen.
	lowBias recipe = iota
	// lowLogit gives zero rows a logit bias that no input makes up for.
	lowLogit
	// copies repeats the whole router, which divides every softmax score by the same number. The
	// selection bias is divided and the weights are multiplied to match, and the copies get a low bias.
	copies
	// meanRows alone never beat the best real row, but may come second.
	meanRows
)

const (
	unreachableLogit = -1e4
	// biasGap keeps an entry from winning, since scores lie in [0, 1]. It is finite so that training
	// can bring the expert to life.
	biasGap = 2
	// residueStep is the unit in which the bias of a copy records how a division was rounded.
	residueStep = 0.25
)

// AddZeroExperts returns the model with count more zero experts in each MoE layer. Unless the options
// allow otherwise, they are out of reach and the model computes the same function.
func (m *Model) AddZeroExperts(count int, options ZeroOptions) (*Model, *Change, error) {
	if err := inRange("the number of zero experts to add", count, 1, MaxExperts); err != nil {
		return nil, nil, err
	}
	if bias := options.Bias; bias != nil && finite("", float64(float32(math.Abs(*bias)))) != nil {
		return nil, nil, fmt.Errorf("--zero-bias is %v; want a finite number", *bias)
	}
	edited, change, err := m.editRouters(func(r *router) (string, error) {
		how, lossy := r.chooseRecipe(count)
		if options.Bias != nil {
			lossy = "--zero-bias lets the zero experts take tokens from the real ones; without it they stay out of reach"
		}
		return lossy, r.add(count, how, options.Bias)
	})
	return refuseLossy(edited, change, err, options.AllowLossy, fmt.Sprintf("adding %d zero experts", count))
}

// chooseRecipe returns the best recipe for count rows, and why it is lossy if it is.
func (r *router) chooseRecipe(count int) (recipe, string) {
	spec, rows := r.moe.Router, r.rows()
	switch {
	case spec.LogitBias && !spec.SelectionBias && spec.Groups == 0:
		return lowLogit, ""
	case spec.Sigmoid && !spec.SelectionBias && spec.TopK == 1 && spec.Groups == 0:
		return meanRows, ""
	case spec.Sigmoid && !spec.SelectionBias:
		return meanRows, fmt.Sprintf("the router has no bias, so a new row can enter its top %d; only top-1 would be exact", spec.TopK)
	case r.needsCopies(r.bias) && count%rows == 0:
		return copies, ""
	case r.needsCopies(r.bias):
		return lowBias, fmt.Sprintf("new rows shrink the softmax scores, which only whole copies of the router's %d rows make up for; exact: %s", rows, multiples(rows))
	case spec.Groups > 0 && count%(rows/spec.Groups) != 0:
		return lowBias, fmt.Sprintf("the router picks among groups of %d experts, and real experts would change group; exact: %s", rows/spec.Groups, multiples(rows/spec.Groups))
	}
	return lowBias, ""
}

// needsCopies reports whether the size of the softmax scores matters, and not only their order: in
// the weights, or against a selection bias that differs between the experts that can win.
func (r *router) needsCopies(bias []float32) bool {
	reach := slices.Min(bias[:min(max(r.moe.Experts, r.moe.Router.TopK), len(bias))]) - 1
	differs := slices.ContainsFunc(bias, func(b float32) bool { return b >= reach && b != bias[0] })
	return !r.moe.Router.Sigmoid && (!r.moe.Router.Renormalise || differs)
}

func multiples(n int) string { return fmt.Sprintf("%d, %d, %d, ...", n, 2*n, 3*n) }

func (r *router) add(count int, how recipe, liveBias *float64) error {
	spec, rows := &r.moe.Router, r.rows()
	for _, role := range []Role{RouterWeight, RouterBias} {
		if role == RouterBias && !spec.LogitBias {
			continue
		}
		if err := r.extend(role, count, how, liveBias); err != nil {
			return err
		}
	}
	if how == lowBias || how == copies || how == meanRows && liveBias != nil {
		parts := 1
		if how == copies {
			parts += count / rows
		}
		r.addBias(count, parts, liveBias)
		if !spec.Renormalise {
			spec.Scale = decimal(spec.Scale * float64(parts))
		}
	}
	r.moe.ZeroExperts += count
	r.regroup(rows)
	return nil
}

// extend appends count rows to the router's weight or its logit bias.
func (r *router) extend(role Role, count int, how recipe, liveBias *float64) error {
	old, err := r.tensor(role)
	if err != nil {
		return err
	}
	shape := append(tensor.Shape{count}, old.Shape()[1:]...)
	row := make([]float32, shape[1:].Elements())
	switch {
	case how == copies:
		parts := slices.Repeat([]shard.Expr{shard.Param("old", old.Shape())}, 1+count/r.rows())
		return r.compose(role, shard.Concat(0, parts...), shard.Values{"old": old})
	case how != lowLogit:
		row, err = r.meanRow(role, r.rows())
	case role == RouterBias && liveBias != nil:
		row[0] = float32(*liveBias)
	case role == RouterBias:
		row[0] = unreachableLogit
	}
	if err != nil {
		return err
	}
	added := shard.Cast(repeated(floatBlock(row, shape[1:]), shape), old.DType())
	return r.compose(role, shard.Concat(0, shard.Param("old", old.Shape()), shard.Param("added", shape)), shard.Values{"old": old, "added": added})
}

// addBias divides the selection bias into parts and appends count entries.
//
// Dividing by 3, say, loses a last bit that removal must restore. The bias of each row's first copy
// only has to be low, so it is lowered further by a few steps that record the rounding.
func (r *router) addBias(count, parts int, liveBias *float64) {
	divided := mapped(r.bias, func(b float32) float32 { return b / float32(parts) })
	added := slices.Repeat([]float32{lowEntry(divided)}, count)
	if liveBias != nil {
		added = slices.Repeat([]float32{float32(*liveBias)}, count)
	} else if parts > 1 {
		for i, bias := range r.bias {
			added[i] -= residueStep * float32(slices.Index(undivided(divided[i], parts), bias))
		}
	}
	r.setBias(append(divided, added...))
}

// lowEntry returns a selection bias that never wins against the others.
func lowEntry(others []float32) float32 {
	return float32(math.Floor(float64(slices.Min(others)))) - biasGap
}

// undivided returns the numbers that may have given quotient, the likeliest first.
func undivided(quotient float32, parts int) []float32 {
	product := quotient * float32(parts)
	return []float32{product, math.Nextafter32(product, -math.MaxFloat32), math.Nextafter32(product, math.MaxFloat32)}
}
