package verify

import (
	"slices"

	"github.com/moeckpt/moeckpt/model"
)

// The stages of a block.
const (
	stageNorm       = "norm"
	stageAttention  = "attention"
	stageRouter     = "router"
	stageFirstGEMM  = "first GEMM"
	stageActivation = "activation"
	stageSecondGEMM = "second GEMM"
	stageCombine    = "combine"
)

// suspect is all that one side's block depends on, with the ranks' shares joined so that the two
// sides can be held against each other.
type suspect struct {
	// parts are in the order in which the block uses them.
	parts []part
	// replicas are other ranks' copies of parts.
	replicas []part
	// settings is comparable. settingsStage is where they act, and otherStage is what is left when
	// they and the weights agree.
	settings                  any
	settingsStage, otherStage string
}

type part struct {
	role   model.Role
	stage  string
	weight Weight
}

func (s *suspect) add(stage string, role model.Role, w Weight) {
	if !w.Absent() {
		s.parts = append(s.parts, part{role, stage, w})
	}
}

// addReplicated adds a tensor of which each rank has a copy.
func (s *suspect) addReplicated(stage string, role model.Role, copies []Weight) {
	for i, w := range copies {
		if i == 0 {
			s.add(stage, role, w)
		} else if !w.Absent() {
			s.replicas = append(s.replicas, part{role, stage, w})
		}
	}
}

func field[T any](ranks []T, pick func(T) Weight) []Weight {
	return each(ranks, func(_ int, rank T) Weight { return pick(rank) })
}

// addedOnce joins the copies of a bias that should be added on one rank, so that a second shows in the shape.
func addedOnce(copies []Weight) Weight { return Join(0, slices.DeleteFunc(copies, Weight.Absent)...) }

func normSuspect(weight Weight, eps float64) suspect {
	return suspect{parts: []part{{model.MLPNorm, stageNorm, weight}}, settings: eps}
}

func mlpSuspect(ranks []MLP) suspect {
	s := suspect{settingsStage: stageActivation, otherStage: stageCombine}
	s.add(stageFirstGEMM, model.Gate, Join(0, field(ranks, func(m MLP) Weight { return m.Gate })...))
	s.add(stageFirstGEMM, model.Up, Join(0, field(ranks, func(m MLP) Weight { return m.Up })...))
	s.add(stageFirstGEMM, model.GateBias, Join(0, field(ranks, func(m MLP) Weight { return m.GateBias })...))
	s.add(stageFirstGEMM, model.UpBias, Join(0, field(ranks, func(m MLP) Weight { return m.UpBias })...))
	s.add(stageSecondGEMM, model.Down, Join(1, field(ranks, func(m MLP) Weight { return m.Down })...))
	s.add(stageSecondGEMM, model.DownBias, addedOnce(field(ranks, func(m MLP) Weight { return m.DownBias })))
	return s
}

// sharesOf returns what each rank holds of an expert.
func sharesOf(view MoE, expert int) (shares []MLP) {
	for _, rank := range view.Ranks {
		if i := expert - rank.First; i >= 0 && i < len(rank.Experts) {
			shares = append(shares, rank.Experts[i])
		}
	}
	return shares
}

func expertSuspect(m *moeBlock, expert int) suspect {
	s := mlpSuspect(sharesOf(m.view, expert))
	s.settings = m.Activation
	return s
}

func sharedSuspect(m *moeBlock) suspect {
	s := mlpSuspect(m.view.Shared)
	s.add(stageCombine, model.SharedScale, m.view.SharedScale)
	return s
}

func routerSuspect(m *moeBlock) suspect {
	s := suspect{settings: m.Router}
	s.add(stageRouter, model.RouterWeight, m.view.Router)
	s.add(stageRouter, model.RouterBias, m.view.RouterBias)
	s.add(stageRouter, model.SelectionBias, m.view.SelectionBias)
	return s
}

func attentionSuspect(spec model.Attention, eps float64, view Sublayer) suspect {
	type settings struct {
		model.Attention
		eps float64
	}
	s := suspect{settings: settings{spec, eps}, settingsStage: stageAttention, otherStage: stageAttention}
	of := func(pick func(Attention) Weight) []Weight { return field(view.Attention, pick) }
	joined := func(role model.Role, pick func(Attention) Weight) { s.add(stageAttention, role, Join(0, of(pick)...)) }
	// With more ranks than key heads, runs of ranks name the same rows.
	keys := func(role model.Role, pick func(Attention) Weight) {
		var distinct []Weight
		for run := range slices.Chunk(of(pick), max(1, len(view.Attention)/spec.KVHeads)) {
			distinct = append(distinct, run[0])
		}
		s.add(stageAttention, role, Join(0, distinct...))
	}
	s.addReplicated(stageNorm, model.AttentionNorm, of(func(a Attention) Weight { return a.Norm }))
	s.addReplicated(stageAttention, model.QueryDown, of(func(a Attention) Weight { return a.QueryDown }))
	s.addReplicated(stageAttention, model.QueryLatentNorm, of(func(a Attention) Weight { return a.QueryLatentNorm }))
	s.addReplicated(stageAttention, model.KVDown, of(func(a Attention) Weight { return a.KVDown }))
	s.addReplicated(stageAttention, model.KVLatentNorm, of(func(a Attention) Weight { return a.KVLatentNorm }))
	joined(model.Query, func(a Attention) Weight { return a.Query })
	keys(model.Key, func(a Attention) Weight { return a.Key })
	keys(model.Value, func(a Attention) Weight { return a.Value })
	joined(model.KVUp, func(a Attention) Weight { return a.KVUp })
	joined(model.QueryBias, func(a Attention) Weight { return a.QueryBias })
	keys(model.KeyBias, func(a Attention) Weight { return a.KeyBias })
	keys(model.ValueBias, func(a Attention) Weight { return a.ValueBias })
	if spec.QKNorm == model.QKNormAllHeads {
		joined(model.QueryNorm, func(a Attention) Weight { return a.QueryNorm })
		keys(model.KeyNorm, func(a Attention) Weight { return a.KeyNorm })
	} else {
		s.addReplicated(stageAttention, model.QueryNorm, of(func(a Attention) Weight { return a.QueryNorm }))
		s.addReplicated(stageAttention, model.KeyNorm, of(func(a Attention) Weight { return a.KeyNorm }))
	}
	joined(model.Sinks, func(a Attention) Weight { return a.Sinks })
	s.add(stageAttention, model.Output, Join(1, of(func(a Attention) Weight { return a.Output })...))
	s.add(stageAttention, model.OutputBias, addedOnce(of(func(a Attention) Weight { return a.OutputBias })))
	if view.Pairing.adjacent(spec.Rope) != spec.Rope.Interleaved {
		publishedRopeOrder(s.parts, spec)
		publishedRopeOrder(s.replicas, spec)
	}
	return s
}

// publishedRopeOrder puts the rotated rows of each head back in the order that the Spec has.
func publishedRopeOrder(parts []part, spec model.Attention) {
	for i, p := range parts {
		width, first := spec.HeadDim, 0
		switch p.role {
		case model.KVDown:
			width, first = p.weight.Len(0), spec.Latent.KVRank
		case model.Query, model.Key, model.QueryBias, model.KeyBias, model.QueryNorm, model.KeyNorm:
			if spec.IsLatent() {
				first = spec.HeadDim - spec.Rope.Dim
			}
		default:
			continue
		}
		rows := make([]Weight, p.weight.Len(0))
		for row := range rows {
			source := row
			if c, half := row%width-first, spec.Rope.Dim/2; c >= 0 && c < 2*half {
				stored := c%half*2 + c/half
				if spec.Rope.Interleaved {
					stored = c%2*half + c/2
				}
				source += stored - c
			}
			rows[row] = p.weight.Narrow(0, source, 1)
		}
		parts[i].weight = Join(0, rows...)
	}
}
