package forward

import (
	"maps"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func init() {
	kinds[model.MLPBlock] = kind{
		prepare: func(s *side, b block) computation {
			return s.mlp(denseShares(b), s.activation(b.settings().MLPActivation()))
		},
		inputs: func(b block) []located {
			in := mlpInputs(denseShares(b))
			in.Settings = b.settings().MLPActivation()
			return []located{{b.place(b.name()), in}}
		},
	}
}

// denseShares gives a dense MLP the roles of an expert, so that one MLP serves both.
func denseShares(b block) []rankview.Share {
	return lists.Map(b.Ranks, func(_ int, rank rankview.Share) rankview.Share {
		share := rankview.Share{}
		maps.Copy(share, rank)
		share[model.Gate], share[model.Up], share[model.Down] = rank[model.DenseGate], rank[model.DenseUp], rank[model.DenseDown]
		return share
	})
}

// mlp is an MLP, summed over tensor ranks.
func (s *side) mlp(ranks []rankview.Share, f kernels.Activation) computation {
	type shares struct{ gate, up, down *stack }
	var all []shares
	for _, rank := range ranks {
		width, hidden := rank[model.Up].Len(0), s.spec.Hidden
		var gate *stack
		if f.Kind != kernels.SquaredReLU {
			gate = s.projection(rank, model.Gate, model.GateBias, width, hidden)
		}
		all = append(all, shares{
			gate,
			s.projection(rank, model.Up, model.UpBias, width, hidden),
			s.projection(rank, model.Down, model.DownBias, hidden, width),
		})
	}
	return func(dst, x matrix) {
		for _, rank := range all {
			end := s.scope()
			rank.down.addProduct(dst, s.activated(rank.gate, rank.up, x, matrix{}, f), matrix{})
			end()
		}
	}
}

// activated returns what an MLP, or a run of experts with offsets, hands to its down projection. gate may be nil.
func (s *side) activated(gate, up *stack, x, offsets matrix, f kernels.Activation) matrix {
	inner := s.matrix(x.Rows, up.out)
	if gate == nil {
		up.addProduct(inner, x, offsets)
		s.Activate(inner, inner, matrix{}, f)
		return inner
	}
	gates := s.matrix(x.Rows, up.out)
	gate.addProduct(gates, x, offsets)
	up.addProduct(inner, x, offsets)
	s.Activate(inner, gates, inner, f)
	return inner
}

var activations = map[model.ActivationKind]kernels.ActivationKind{
	model.SwiGLU: kernels.SiLU, model.ClampedSwiGLU: kernels.ClampedSwiGLU, model.GELU: kernels.GELU,
	model.LimitedSwiGLU: kernels.LimitedSwiGLU, model.SquaredReLU: kernels.SquaredReLU, model.GeGLU: kernels.GELU,
}

func (s *side) activation(a model.Activation) kernels.Activation {
	if a.Kind == model.SquaredReLU {
		s.scanner()
	}
	return kernels.Activation{Kind: activations[a.Kind], Alpha: float32(a.Alpha), Limit: float32(a.Limit)}
}

func mlpInputs(ranks []rankview.Share) diagnose.Inputs {
	in := diagnose.Inputs{SettingsStage: diagnose.StageActivation, OtherStage: diagnose.StageCombine}
	for _, role := range []model.Role{model.Gate, model.Up, model.GateBias, model.UpBias} {
		in.Add(diagnose.StageFirstGEMM, role, rankview.Join(0, rankview.Copies(ranks, role)...))
	}
	in.Add(diagnose.StageSecondGEMM, model.Down, rankview.Join(1, rankview.Copies(ranks, model.Down)...))
	in.AddOnce(diagnose.StageSecondGEMM, model.DownBias, rankview.Copies(ranks, model.DownBias))
	return in
}
