package forward

import (
	"maps"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func init() {
	kinds[model.MLPBlock] = kind{
		prepare: func(s *side, b block) computation {
			return s.mlp(denseShares(b), kernels.Activation{Kind: kernels.SiLU})
		},
		inputs: func(b block) []located { return []located{{b.place(b.name()), mlpInputs(denseShares(b))}} },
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

// mlp is a gated MLP, summed over tensor ranks.
func (s *side) mlp(ranks []rankview.Share, f kernels.Activation) computation {
	type shares struct{ gate, up, down *stack }
	var all []shares
	for _, rank := range ranks {
		width, hidden := rank[model.Up].Len(0), s.spec.Hidden
		all = append(all, shares{
			s.projection(rank, model.Gate, model.GateBias, width, hidden),
			s.projection(rank, model.Up, model.UpBias, width, hidden),
			s.projection(rank, model.Down, model.DownBias, hidden, width),
		})
	}
	return func(dst, x matrix) {
		for _, rank := range all {
			end := s.scope()
			gate, up := rank.gate.product(x), rank.up.product(x)
			s.Activate(up, gate, up, f)
			rank.down.addProduct(dst, up, matrix{})
			end()
		}
	}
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
