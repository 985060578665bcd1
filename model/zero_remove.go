package model

import (
	"errors"
	"slices"

	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// RemoveZeroExperts is the inverse of AddZeroExperts, and needs nothing but the weights. It removes
// the zero experts that are out of reach, where that leaves the function unchanged, and keeps any
// that the model was trained with. With allowLossy it removes them all.
func (m *Model) RemoveZeroExperts(allowLossy bool) (*Model, *Change, error) {
	// Every layer has to lose the same number, or no config could describe the result.
	removable, zeros := MaxExperts, 0
	_, _, err := m.editRouters(func(r *router) (string, error) {
		count, _, err := r.findRemovable(MaxExperts)
		removable, zeros = min(removable, count), max(zeros, r.moe.ZeroExperts)
		return "", err
	})
	if err != nil {
		return nil, nil, err
	}
	if zeros == 0 {
		return nil, nil, errors.New("the model has no zero experts to remove")
	}
	edited, change, err := m.editRouters(func(r *router) (lossy string, err error) {
		count, how, err := r.findRemovable(removable)
		if err == nil && count > 0 {
			err = r.remove(count, how)
		}
		if err != nil || count == removable && count > 0 && (!allowLossy || r.moe.ZeroExperts == 0) {
			return "", err
		}
		return "the router can choose them, or its softmax depends on their rows; only those that --add-zero-experts left out of reach come out exactly",
			r.remove(r.moe.ZeroExperts, meanRows)
	})
	if err == nil {
		err = edited.dropIdleBias()
	}
	return refuseLossy(edited, change, err, allowLossy, "removing the zero experts")
}

// findRemovable returns the greatest number of last rows, up to most, that an exact recipe could
// have added, and that recipe.
func (r *router) findRemovable(most int) (int, recipe, error) {
	weight, err := r.floats(RouterWeight)
	var logitBias []float32
	if err == nil && r.moe.Router.LogitBias {
		logitBias, err = r.floats(RouterBias)
	}
	if err != nil {
		return 0, 0, err
	}
	spec, rows := r.moe.Router, r.rows()
	for count := min(most, r.moe.ZeroExperts, rows-spec.TopK); count > 0; count-- {
		kept := rows - count
		if spec.Groups > 0 && count%(rows/spec.Groups) != 0 {
			continue
		}
		// Scores lie in [0, 1], so a gap above 1 decides.
		outOfReach := spec.SelectionBias && slices.Max(r.bias[kept:]) < slices.Min(r.bias[:kept])-1
		switch {
		case outOfReach && !r.needsCopies(r.bias[:kept]):
			return count, lowBias, nil
		case outOfReach && count%kept == 0 && repeats(weight, len(weight)/rows*kept) && repeats(logitBias, kept):
			return count, copies, nil
		case spec.SelectionBias:
		case spec.LogitBias && slices.Max(logitBias[kept:]) < min(slices.Min(logitBias[:kept]), 0)+unreachableLogit/2:
			return count, lowLogit, nil
		case spec.Sigmoid && spec.TopK == 1 && !spec.LogitBias:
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
func (r *router) endsInMean(weight []float32, kept int) (bool, error) {
	hidden := len(weight) / r.rows()
	added := weight[kept*hidden:]
	if !repeats(added, hidden) {
		return false, nil
	}
	mean, err := r.meanRow(RouterWeight, kept)
	if err != nil {
		return false, err
	}
	dtype := r.model.value(r.param(RouterWeight), "").DType()
	stored, err := loadFloats(shard.Cast(shard.Constant(floatBlock(mean, tensor.Shape{hidden})), dtype))
	return slices.Equal(stored, added[:hidden]), err
}

func (r *router) remove(count int, how recipe) error {
	spec, rows := &r.moe.Router, r.rows()
	kept := rows - count
	for _, role := range []Role{RouterWeight, RouterBias} {
		if old := r.model.value(r.param(role), ""); old != nil {
			if err := r.compose(role, shard.Slice(shard.Param("old", old.Shape()), 0, 0, kept), shard.Values{"old": old}); err != nil {
				return err
			}
		}
	}
	if how == copies {
		r.multiplyBias(kept)
		if !spec.Renormalise {
			spec.Scale = decimal(spec.Scale / float64(rows/kept))
		}
	}
	if r.bias = r.bias[:kept]; spec.SelectionBias {
		r.setBias(r.bias)
	}
	r.moe.ZeroExperts -= count
	r.regroup(rows)
	return nil
}

// multiplyBias undoes the division in addBias, with the rounding that the first copies record.
func (r *router) multiplyBias(kept int) {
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

// dropIdleBias removes a selection bias that is all zeros, as AddZeroExperts gives to a router that
// had none. It stays in a model whose family has one.
func (m *Model) dropIdleBias() error {
	spec := m.Spec.Clone()
	for layer := range len(spec.Layers) + len(spec.MTP) {
		if bias := m.value(Param{Role: SelectionBias, Layer: layer}, ""); bias != nil {
			entries, err := loadFloats(bias)
			if err != nil || slices.ContainsFunc(entries, func(b float32) bool { return b != 0 }) {
				return err
			}
		}
		spec.Layer(layer).MoE.Router.SelectionBias = false
	}
	if _, err := ConfigFor(m.Spec, m.Config); err == nil {
		return nil
	}
	return m.reshape(spec)
}
