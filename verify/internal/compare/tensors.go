package compare

import (
	"context"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// places lists the share's values of a model in the order of its architecture, each as a Finding that lacks a message.
func (m *Models) places(of *model.Model) []outcome.Finding {
	var found []outcome.Finding
	rest := maps.Clone(of.Values)
	maps.DeleteFunc(rest, func(name string, _ shard.Value) bool { return !m.Share.Has(name) })
	if of.Spec != nil {
		for param := range of.Spec.Params() {
			if name := param.String(); rest[name] != nil {
				found = append(found, placeOf(param))
				delete(rest, name)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(rest)) {
		found = append(found, outcome.Finding{Check: outcome.Tensors, Param: name})
	}
	return found
}

func placeOf(p model.Param) outcome.Finding {
	f := outcome.Finding{Check: outcome.Tensors, Param: p.String()}
	if p.Role != model.Embedding && p.Role != model.FinalNorm && p.Role != model.Head {
		f.Layer = new(p.Layer)
	}
	if p.Role.OfExpert() {
		f.Expert = new(p.Expert)
	}
	return f
}

// pairTensors returns the tensors to compare, and reports those that have no counterpart.
func (m *Models) pairTensors() []*comparison {
	var pairs []*comparison
	for _, place := range m.places(m.want) {
		want, got := m.want.Values[place.Param], m.got.Values[place.Param]
		if got == nil {
			m.Log.Add(place.At(shard.Views(want)).Saying("only in %s", m.A.Name))
			continue
		}
		shape, ok := m.commonShape(place.Param, want.Shape(), got.Shape())
		switch {
		case !ok:
			m.Log.Add(place.At(shard.Views(got)).Saying("shape %v, want %v", got.Shape(), want.Shape()))
		case want.DType() != got.DType() && (!want.DType().IsFloat() || !got.DType().IsFloat()):
			m.Log.Add(place.At(shard.Views(got)).Saying("dtype %v, want %v", got.DType(), want.DType()))
		default:
			c := newComparison(place, want, got, shape)
			c.Rounded, pairs = m.Rounded, append(pairs, c)
		}
	}
	for _, place := range m.places(m.got) {
		if m.want.Values[place.Param] == nil {
			m.Log.Add(place.At(shard.Views(m.got.Values[place.Param])).Saying("only in %s", m.B.Name))
		}
	}
	return pairs
}

// commonShape returns the part of two tensors to compare: all, unless one may end in padding rows.
func (m *Models) commonShape(name string, want, got tensor.Shape) (tensor.Shape, bool) {
	ofVocabulary := name == model.Param{Role: model.Embedding}.String() || name == model.Param{Role: model.Head}.String()
	if want.Equal(got) || m.want.Spec == nil || !ofVocabulary {
		return want, want.Equal(got)
	}
	rows, ok := rankview.CommonVocabulary(m.want.Spec, m.got.Spec)
	if !ok || !want.Equal(tensor.Shape{m.want.Spec.Vocab, m.want.Spec.Hidden}) || !got.Equal(tensor.Shape{m.got.Spec.Vocab, m.want.Spec.Hidden}) {
		return nil, false
	}
	m.Log.Warnf("the true vocabulary is unknown on one side, so the %d common rows were compared", rows)
	return tensor.Shape{rows, want[1]}, true
}

func (m *Models) replicasOf(of *model.Model) []*comparison {
	var replicas []*comparison
	for _, place := range m.places(of) {
		replicas = append(replicas, replicasAt(place, of.Values[place.Param])...)
	}
	return replicas
}

func replicasAt(place outcome.Finding, value shard.Value) (replicas []*comparison) {
	for _, replica := range shard.Replicas(value) {
		c := newComparison(place, shard.StoredView(replica.Original), shard.StoredView(replica.Copy), replica.Copy.Shape)
		c.original, replicas = &replica.Original, append(replicas, c)
	}
	return replicas
}

// comparePadding compares the padding rows that both sides have. A conversion must keep those that are
// not zeros. Between any other two checkpoints a difference is told, but changes no token's logit.
func (m *Models) comparePadding(ctx context.Context) error {
	for _, role := range []model.Role{model.Embedding, model.Head} {
		if !m.Share.Has(model.PaddingName(role)) {
			continue
		}
		want, got := m.PaddingRows(m.A, role), m.PaddingRows(m.B, role)
		rows := min(want.Len(0), got.Len(0))
		if rows == 0 || want.Len(1) != got.Len(1) || m.TokenRows(m.A) != m.TokenRows(m.B) || role == model.Head && m.A.Model.Spec.Tied && m.B.Model.Spec.Tied {
			continue
		}
		want, got = want.Narrow(0, 0, rows), got.Narrow(0, 0, rows)
		c := newComparison(outcome.Finding{Check: outcome.Tensors, Param: model.PaddingName(role)}, want, got, got.Shape())
		if m.A.Edited != nil {
			if zeros, err := diagnose.AllZero(want); err != nil {
				return err
			} else if zeros {
				continue
			}
			if masters := paddingMasters(m.A.Model, role, want.DType()); masters != nil {
				c.Want = masters
			}
			c.Want = shard.Cast(c.Want, got.DType())
		}
		if err := compareAll(ctx, m.Jobs, []*comparison{c}, nil); err != nil {
			return err
		}
		switch {
		case c.result.Count == 0:
		case m.A.Edited != nil:
			f := c.describe()
			f.Cause = "the source's padding rows were not kept"
			m.Log.Add(f)
		default:
			m.PaddingDiffers = true
			m.Log.Warnf("the padding rows of the %s differ between %s and %s, by up to %.3g", role, m.A.Name, m.B.Name, c.result.MaxAbs)
		}
	}
	return nil
}

// paddingMasters returns a model's padding rows if they are the optimizer's copies, and so wider than its ranks' own.
func paddingMasters(m *model.Model, role model.Role, stored tensor.DType) shard.Value {
	if m.Spec.Tied {
		role = model.Embedding
	}
	if rows := m.Padding[role]; rows != nil && rows.DType().Size() > stored.Size() {
		return rows
	}
	return nil
}
