package source

import (
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify"
)

// joinMTP gives the model back the multi-token-prediction (MTP) layers that were kept in the side file,
// because the framework cannot build them. It returns the file's other tensors.
func (c *Checkpoint) joinMTP(own sideFiles) shard.Values {
	m := c.Model
	if len(own.carried) == 0 || own.config == nil || m.Spec == nil || len(m.Spec.MTP) > 0 {
		return own.carried
	}
	kept, err := own.config.Spec()
	if err != nil || len(kept.MTP) == 0 {
		return own.carried
	}
	spec, values, others := m.Spec.Clone(), shard.Values{}, maps.Clone(own.carried)
	spec.MTP = kept.MTP
	names, _ := own.config.Names() // It gave a Spec.
	for p := range spec.Params() {
		if p.Layer < len(spec.Layers) {
			continue
		}
		name := names.Of(spec, p)
		if others[name] == nil || !others[name].Shape().Equal(spec.Shape(p)) {
			return own.carried
		}
		values[p.String()] = others[name]
		delete(others, name)
	}
	// Training may have changed RoPE, and a config has only one.
	if i := slices.IndexFunc(spec.Layers, func(l model.Layer) bool { return l.Attention.Rope.Dim > 0 }); i >= 0 {
		for n := range spec.MTP {
			if rope := &spec.MTP[n].Attention.Rope; rope.Dim > 0 {
				*rope = spec.Layers[i].Attention.Rope
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		m.Values[name], c.Tensors = values[name], append(c.Tensors, shard.Views(values[name])...)
	}
	if m.Spec = spec; c.Ranks != nil {
		c.Ranks = withSideMTP{c.Ranks, hf.RanksOf(m).(verify.MTPRanks), len(spec.Layers)}
	}
	if c.Iteration > 0 {
		c.Warnf("the MTP layers come from a side file, and %s has not trained them with the rest; --drop 'mtp.*' leaves them out", c.Layout)
	}
	return others
}

// withSideMTP is a framework's ranks, and after their layers those of the side file.
type withSideMTP struct {
	verify.Ranks
	side  verify.MTPRanks
	depth int
}

func (r withSideMTP) Layer(i int) (verify.Layer, error) {
	if i < r.depth {
		return r.Ranks.Layer(i)
	}
	return r.side.Layer(i)
}

func (r withSideMTP) MTP(i int) (verify.MTP, error) { return r.side.MTP(i) }
