package compare

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// TrainingTotals counts the work of Training.
type TrainingTotals struct{ Compared, Replicas, Masters, Counters, Different int }

// Training compares the states of A and B by parameter, and their counters; b is nil if there is no B.
// It also compares each replica with its original, and each of A's masters with its weight. A conversion
// has done both for its source.
func (m *Models) Training(ctx context.Context, a, b *model.Training, progress func(done, total int64)) (totals TrainingTotals, err error) {
	before := len(m.Log.Findings)
	var pairs, replicas, masters []*comparison
	if m.A.Edited == nil {
		replicas, masters = m.stateReplicas(m.A.Model, a), m.roundedMasters(m.A.Model, a)
	}
	if b != nil {
		if pairs, err = m.pairStates(a, b); err != nil {
			return totals, err
		}
		replicas = append(replicas, m.stateReplicas(m.B.Model, b)...)
		totals.Counters = m.compareCounters(a.Counters, b.Counters)
	}
	all := slices.Concat(pairs, replicas, masters)
	if err := compareAll(ctx, m.Jobs, all, progress); err != nil {
		return totals, err
	}
	for _, c := range all {
		if c.result.Count > 0 {
			m.Log.Add(c.describe())
		}
	}
	totals.Compared, totals.Replicas, totals.Masters, totals.Different = len(pairs), len(replicas), len(masters), len(m.Log.Findings)-before
	return totals, nil
}

// stateOf returns the place of one state of a weight.
func stateOf(weight outcome.Finding, state model.State) outcome.Finding {
	weight.Check, weight.Param = outcome.Optimizer, state.Of(weight.Param)
	return weight
}

func (m *Models) pairStates(a, b *model.Training) ([]*comparison, error) {
	var pairs []*comparison
	// The tensors check reports a weight that only B has.
	for _, weight := range m.places(m.A.Model) {
		for _, state := range model.OptimizerStates() {
			place := stateOf(weight, state)
			switch want, got := a.Values[place.Param], b.Values[place.Param]; {
			case want == nil && got == nil:
			case got == nil:
				m.Log.Add(place.At(shard.Views(want)).Saying("only in %s", m.A.Name))
			case want == nil:
				m.Log.Add(place.At(shard.Views(got)).Saying("only in %s", m.B.Name))
			default:
				if shape, ok := m.commonShape(weight.Param, want.Shape(), got.Shape()); ok {
					pairs = append(pairs, newComparison(place, want, got, shape))
				} else {
					m.Log.Add(place.At(shard.Views(got)).Saying("shape %v, want %v", got.Shape(), want.Shape()))
				}
			}
		}
	}
	padding, err := m.pairPaddingStates(a, b)
	return append(pairs, padding...), err
}

// pairPaddingStates pairs the padding rows that both sides have. A conversion may refill those that are zeros.
func (m *Models) pairPaddingStates(a, b *model.Training) (pairs []*comparison, err error) {
	if m.A.Model.Spec.Vocab != m.B.Model.Spec.Vocab {
		return nil, nil
	}
	for _, name := range slices.Sorted(maps.Keys(a.Padding)) {
		want, got := a.Padding[name], b.Padding[name]
		if !m.Share.Has(name) || got == nil && !m.padded(name) || got != nil && want.Shape()[1] != got.Shape()[1] {
			continue
		}
		if m.A.Edited != nil || got == nil {
			zeros := shard.Constant(tensor.Block{Data: make([]byte, 8), DType: want.DType(), Shape: want.Shape(), Strides: []int{0, 0}})
			if d, err := shard.Compare(want, zeros, tensor.Whole(want.Shape())); err != nil {
				return nil, err
			} else if d.Count == 0 {
				continue
			}
		}
		place := outcome.Finding{Check: outcome.Optimizer, Param: name}
		if got == nil {
			m.Log.Add(place.At(shard.Views(want)).Saying("only in %s", m.A.Name))
			continue
		}
		common := tensor.Shape{min(want.Shape()[0], got.Shape()[0]), want.Shape()[1]}
		pairs = append(pairs, newComparison(place, want, got, common))
	}
	return pairs, nil
}

// padded reports whether B has the padding rows to which a state belongs.
func (m *Models) padded(state string) bool {
	for role := range m.B.Model.Padding {
		if strings.HasPrefix(state, model.PaddingName(role)) {
			return true
		}
	}
	return false
}

func (m *Models) compareCounters(a, b map[string]string) int {
	names := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(names)
	names = slices.DeleteFunc(slices.Compact(names), func(name string) bool { return !m.Share.Has(name) })
	for _, name := range names {
		place := outcome.Finding{Check: outcome.Optimizer, Param: name}
		switch want, got := a[name], b[name]; {
		case want == got:
		case got == "":
			m.Log.Add(place.Saying("only in %s, where it is %s", m.A.Name, want))
		case want == "":
			m.Log.Add(place.Saying("only in %s, where it is %s", m.B.Name, got))
		default:
			m.Log.Add(place.Saying("%s in %s, but %s in %s", want, m.A.Name, got, m.B.Name))
		}
	}
	return len(names)
}

func (m *Models) stateReplicas(of *model.Model, t *model.Training) (replicas []*comparison) {
	for _, weight := range m.places(of) {
		for _, state := range model.OptimizerStates() {
			place := stateOf(weight, state)
			replicas = append(replicas, replicasAt(place, t.Values[place.Param])...)
		}
	}
	return replicas
}

func (m *Models) roundedMasters(of *model.Model, t *model.Training) (masters []*comparison) {
	for _, place := range m.places(of) {
		weight, _ := model.AsTrained(of.Values[place.Param])
		place := stateOf(place, model.Master)
		if master := t.Values[place.Param]; master != nil {
			place.Cause = "the master weights do not round to the weights"
			masters = append(masters, newComparison(place, weight, shard.Cast(master, weight.DType()), weight.Shape()))
		}
	}
	return masters
}
