package verify

import (
	"maps"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func (s *Subject) view() *rankview.Subject {
	view := &rankview.Subject{Name: s.Name, Model: s.Model, Edited: s.Edited}
	if mtp, ok := s.Ranks.(MTPRanks); ok {
		view.Ranks = mtpByBlock{byBlock{mtp, s.Model.Spec}, mtp}
	} else if s.Ranks != nil {
		view.Ranks = byBlock{s.Ranks, s.Model.Spec}
	}
	return view
}

// byBlock gives every block of a layout's Ranks the form in which the forward pass takes it.
type byBlock struct {
	ranks Ranks
	spec  *model.Spec
}

func (r byBlock) Outer() (rankview.Outer, error) {
	o, err := r.ranks.Outer()
	return rankview.Outer{Embedding: Join(0, o.Embedding...).window, Head: Join(0, o.Head...).window, Norm: o.Norm.window, Collapse: o.Collapse.view()}, err
}

func (r byBlock) Layer(i int) ([]rankview.Block, error) {
	layer, err := r.ranks.Layer(i)
	if err != nil {
		return nil, err
	}
	spec := r.spec.Layer(i)
	return lists.Map(spec.Blocks(), func(_ int, b model.Block) rankview.Block {
		shares, pairing := layer.Blocks[b], layer.Pairing
		if shares == nil && b.Sublayer < len(layer.Sublayers) {
			shares, pairing = layer.Sublayers[b.Sublayer].shares(b), layer.Sublayers[b.Sublayer].Pairing
		}
		view := rankview.Block{Block: b, Ranks: lists.Map(shares, func(_ int, s Share) rankview.Share { return s.view() }), Adjacent: pairing == PairAdjacent || pairing == PairAsSpec && spec.Attention.Rope.Interleaved}
		if b.Kind == model.MoEBlock {
			layer.MoE.addTo(&view)
		}
		return view
	}), nil
}

func (s Share) view() rankview.Share {
	view := make(rankview.Share, len(s))
	for role, w := range s {
		view[role] = w.window
	}
	return view
}

func (s Sublayer) shares(b model.Block) []Share {
	switch b.Kind {
	case model.AttentionBlock, model.LatentAttentionBlock:
		return lists.Map(s.Attention, func(_ int, a Attention) Share {
			return Share{
				model.AttentionNorm: a.Norm, model.Query: a.Query, model.Key: a.Key, model.Value: a.Value, model.Output: a.Output,
				model.QueryBias: a.QueryBias, model.KeyBias: a.KeyBias, model.ValueBias: a.ValueBias, model.OutputBias: a.OutputBias,
				model.QueryNorm: a.QueryNorm, model.KeyNorm: a.KeyNorm, model.Sinks: a.Sinks, model.QueryDown: a.QueryDown,
				model.QueryLatentNorm: a.QueryLatentNorm, model.KVDown: a.KVDown, model.KVLatentNorm: a.KVLatentNorm, model.KVUp: a.KVUp,
			}
		})
	case model.MLPBlock:
		return lists.Map(s.Dense, func(_ int, m MLP) Share {
			return Share{
				model.MLPNorm: s.MLPNorm, model.DenseGate: m.Gate, model.DenseUp: m.Up, model.DenseDown: m.Down,
				model.GateBias: m.GateBias, model.UpBias: m.UpBias, model.DownBias: m.DownBias,
			}
		})
	case model.MoEBlock:
		return []Share{{model.MLPNorm: s.MLPNorm}}
	}
	return nil
}

func (m MoE) addTo(b *rankview.Block) {
	expert := func(_ int, e MLP) rankview.Share {
		return rankview.Share{
			model.Gate: e.Gate.window, model.Up: e.Up.window, model.Down: e.Down.window,
			model.GateBias: e.GateBias.window, model.UpBias: e.UpBias.window, model.DownBias: e.DownBias.window,
		}
	}
	if len(b.Ranks) == 0 {
		b.Ranks = []rankview.Share{{}}
	}
	own := Share{model.RouterWeight: m.Router, model.RouterBias: m.RouterBias, model.SelectionBias: m.SelectionBias, model.SharedScale: m.SharedScale}
	own[model.LatentDown], own[model.LatentUp] = m.LatentDown, m.LatentUp
	maps.Copy(b.Ranks[0], own.view())
	b.Shared, b.Bin = lists.Map(m.Shared, expert), m.Bin
	for _, rank := range m.Ranks {
		b.Experts = append(b.Experts, rankview.ExpertRank{First: rank.First, Experts: lists.Map(rank.Experts, expert), FirstZero: rank.FirstZero, Zeros: rank.Zeros})
	}
}
