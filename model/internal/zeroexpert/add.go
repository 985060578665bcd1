package zeroexpert

import (
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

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

// Add appends count zero experts, and says why that changes the function, if it does. liveBias, if set,
// puts them within reach.
func (r *Router) Add(count int, liveBias *float64) (lossy string, err error) {
	how, lossy := r.chooseRecipe(count)
	if liveBias != nil {
		lossy = "--zero-bias lets the zero experts take tokens from the real ones; without it they stay out of reach"
	}
	return lossy, r.add(count, how, liveBias)
}

// chooseRecipe returns the best recipe for count rows, and why it is lossy if it is.
func (r *Router) chooseRecipe(count int) (recipe, string) {
	rows := r.rows()
	switch {
	case r.LogitBias && !r.SelectionBias && r.Groups == 0:
		return lowLogit, ""
	case r.Sigmoid && !r.SelectionBias && r.TopK == 1 && r.Groups == 0:
		return meanRows, ""
	case r.Sigmoid && !r.SelectionBias:
		return meanRows, fmt.Sprintf("the router has no bias, so a new row can enter its top %d; only top-1 would be exact", r.TopK)
	case r.needsCopies(r.bias) && count%rows == 0:
		return copies, ""
	case r.needsCopies(r.bias):
		return lowBias, fmt.Sprintf("new rows shrink the softmax scores, which only whole copies of the router's %d rows make up for; exact: %s", rows, multiples(rows))
	case r.Groups > 0 && count%(rows/r.Groups) != 0:
		return lowBias, fmt.Sprintf("the router picks among groups of %d experts, and real experts would change group; exact: %s", rows/r.Groups, multiples(rows/r.Groups))
	}
	return lowBias, ""
}

// needsCopies reports whether the size of the softmax scores matters, and not only their order: in
// the weights, or against a selection bias that differs between the experts that can win.
func (r *Router) needsCopies(bias []float32) bool {
	reach := slices.Min(bias[:min(max(r.Experts, r.TopK), len(bias))]) - 1
	differs := slices.ContainsFunc(bias, func(b float32) bool { return b >= reach && b != bias[0] })
	return !r.Sigmoid && (!r.Renormalise || differs)
}

func multiples(n int) string { return fmt.Sprintf("%d, %d, %d, ...", n, 2*n, 3*n) }

func (r *Router) add(count int, how recipe, liveBias *float64) (err error) {
	rows := r.rows()
	logit := float32(unreachableLogit)
	if liveBias != nil {
		logit = float32(*liveBias)
	}
	if r.Weight, err = r.extended(r.Weight, count, how, 0); err == nil && r.LogitBias {
		r.Logits, err = r.extended(r.Logits, count, how, logit)
	}
	if err != nil {
		return err
	}
	if how == lowBias || how == copies || how == meanRows && liveBias != nil {
		parts := 1
		if how == copies {
			parts += count / rows
		}
		r.addBias(count, parts, liveBias)
		if !r.Renormalise {
			r.Scale = decimal(r.Scale * float64(parts))
		}
	}
	r.ZeroExperts += count
	r.regroup(rows)
	return nil
}

// extended returns the router's weight or its logit bias with count more rows. Under lowLogit, they hold fill.
func (r *Router) extended(old shard.Value, count int, how recipe, fill float32) (shard.Value, error) {
	kept := shard.Param("old", old.Shape())
	if how == copies {
		return shard.Compose(shard.Concat(0, slices.Repeat([]shard.Expr{kept}, 1+count/r.rows())...), shard.Values{"old": old})
	}
	shape := append(tensor.Shape{count}, old.Shape()[1:]...)
	row := slices.Repeat([]float32{fill}, shape[1:].Elements())
	if how != lowLogit {
		var err error
		if row, err = r.meanRow(old, r.rows()); err != nil {
			return nil, err
		}
	}
	added := floatBlock(row, shape[1:])
	added.Shape, added.Strides = shape, append([]int{0}, added.Strides...) // Every row is the one row.
	return shard.Compose(shard.Concat(0, kept, shard.Param("added", shape)), shard.Values{"old": old, "added": shard.Cast(shard.Constant(added), old.DType())})
}

// addBias divides the selection bias into parts and appends count entries.
//
// Dividing by 3, say, loses a last bit that removal must restore. The bias of each row's first copy
// only has to be low, so it is lowered further by a few steps that record the rounding.
func (r *Router) addBias(count, parts int, liveBias *float64) {
	divided := slices.Clone(r.bias)
	for i := range divided {
		divided[i] /= float32(parts)
	}
	added := slices.Repeat([]float32{lowEntry(divided)}, count)
	if liveBias != nil {
		added = slices.Repeat([]float32{float32(*liveBias)}, count)
	} else if parts > 1 {
		for i, bias := range r.bias {
			added[i] -= residueStep * float32(slices.Index(undivided(divided[i], parts), bias))
		}
	}
	r.bias, r.SelectionBias = append(divided, added...), true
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
