package zeroexpert

import (
	"slices"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Removable returns how many of the last zero experts can be removed with the function unchanged.
func (r *Router) Removable() (int, error) {
	count, _, err := r.findRemovable(r.ZeroExperts)
	return count, err
}

// Remove takes out the last count zero experts, which should be Removable. If they are not, or if all is
// set, it takes out every one, and says why that changes the function.
func (r *Router) Remove(count int, all bool) (lossy string, err error) {
	exact, how, err := r.findRemovable(count)
	if err == nil && exact > 0 {
		err = r.remove(exact, how)
	}
	if err != nil || exact == count && exact > 0 && (!all || r.ZeroExperts == 0) {
		return "", err
	}
	return "the router can choose them, or its softmax depends on their rows; only those that --add-zero-experts left out of reach come out exactly",
		r.remove(r.ZeroExperts, meanRows)
}

// findRemovable returns the greatest number of last rows, up to most, that an exact recipe could
// have added, and that recipe.
func (r *Router) findRemovable(most int) (int, recipe, error) {
	weight, err := Floats(r.Weight)
	var logitBias []float32
	if err == nil && r.LogitBias {
		logitBias, err = Floats(r.Logits)
	}
	if err != nil {
		return 0, 0, err
	}
	rows := r.rows()
	for count := min(most, r.ZeroExperts, rows-r.TopK); count > 0; count-- {
		kept := rows - count
		if r.Groups > 0 && count%(rows/r.Groups) != 0 {
			continue
		}
		// Scores lie in [0, 1], so a gap above 1 decides.
		outOfReach := r.SelectionBias && slices.Max(r.bias[kept:]) < slices.Min(r.bias[:kept])-1
		switch {
		case outOfReach && !r.needsCopies(r.bias[:kept]):
			return count, lowBias, nil
		case outOfReach && count%kept == 0 && repeats(weight, len(weight)/rows*kept) && repeats(logitBias, kept):
			return count, copies, nil
		case r.SelectionBias:
		case r.LogitBias && slices.Max(logitBias[kept:]) < min(slices.Min(logitBias[:kept]), 0)+unreachableLogit/2:
			return count, lowLogit, nil
		case r.Sigmoid && r.TopK == 1 && !r.LogitBias:
			if isMean, err := r.endsInMean(weight, kept); isMean || err != nil {
				return count, meanRows, err
			}
		}
	}
	return 0, 0, nil
}

// repeats reports whether values consists of copies of its first period elements.
func repeats(values []float32, period int) bool {
	return len(values) == 0 || slices.Equal(values[period:], values[:len(values)-period])
}

// endsInMean reports whether all rows after the first kept are their mean, as it would be stored.
func (r *Router) endsInMean(weight []float32, kept int) (bool, error) {
	hidden := len(weight) / r.rows()
	added := weight[kept*hidden:]
	if !repeats(added, hidden) {
		return false, nil
	}
	mean, err := r.meanRow(r.Weight, kept)
	if err != nil {
		return false, err
	}
	stored, err := Floats(shard.Cast(shard.Constant(floatBlock(mean, tensor.Shape{hidden})), r.Weight.DType()))
	return slices.Equal(stored, added[:hidden]), err
}

func (r *Router) remove(count int, how recipe) (err error) {
	rows := r.rows()
	kept := rows - count
	for _, value := range []*shard.Value{&r.Weight, &r.Logits} {
		if old := *value; old != nil {
			if *value, err = shard.Compose(shard.Slice(shard.Param("old", old.Shape()), 0, 0, kept), shard.Values{"old": old}); err != nil {
				return err
			}
		}
	}
	if how == copies {
		r.multiplyBias(kept)
		if !r.Renormalise {
			r.Scale = decimal(r.Scale / float64(rows/kept))
		}
	}
	r.bias = r.bias[:kept]
	r.ZeroExperts -= count
	r.regroup(rows)
	return nil
}

// multiplyBias undoes the division in addBias, with the rounding that the first copies record.
func (r *Router) multiplyBias(kept int) {
	low, parts := lowEntry(r.bias[:kept]), r.rows()/kept
	for i := range kept {
		candidates := undivided(r.bias[i], parts)
		r.bias[i] = candidates[0]
		for steps, candidate := range candidates {
			if r.bias[kept+i] == low-residueStep*float32(steps) {
				r.bias[i] = candidate
			}
		}
	}
}
