package rankview

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

func init() { views[model.MoEBlock] = moe }

func moe(l *layer, b model.Block) {
	first, spec, out := l.group[0], &l.spec.MoE, &l.out.MoE
	if b.Norm != "" {
		l.out.Sublayers[0].MLPNorm = first.get("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
	}
	router := first.child("mlp.router")
	out.Router, out.RouterBias, out.SelectionBias = router.get("weight"), router.get("bias"), router.get("expert_bias")
	if l.spec.Join() == model.JoinHyper || spec.Router.Hashed {
		share := verify.Share{model.MLPNorm: l.out.Sublayers[0].MLPNorm, model.HashTable: router.get("tid2eid")}
		addHyperConnection(share, b, first.child("mlp_hyper_connection"))
		l.give(b, share)
	}
	out.LatentDown, out.LatentUp = first.get("mlp.fc1_latent_proj.weight"), first.get("mlp.fc2_latent_proj.weight")
	if l.spec.Sandwich {
		l.give(b, sandwichShare(first))
	}
	if spec.Shared > 0 && (!l.SkipsShared || spec.ZeroExperts == 0) {
		out.SharedScale = first.get("mlp.shared_experts.gate_weight")
		for _, m := range l.group {
			out.Shared = append(out.Shared, mlp(m.child("mlp.shared_experts"), "", spec.SharedActivation().Gated()))
		}
	}

	// In one expert group, consecutive ranks share experts, ETP at a time.
	sharing, groups := l.ETP, l.EP
	if l.ExtendEP {
		sharing, groups = 1, l.EP*l.ETP
	}
	local, zeros := spec.Experts/groups, spec.ZeroExperts/l.EP
	for r, m := range l.ranks[:l.ETP*l.EP] {
		held := verify.ExpertRank{First: r / sharing * local}
		if r%l.ETP == 0 {
			held.FirstZero, held.Zeros = spec.Experts+r/l.ETP*zeros, zeros
		}
		for j := range local {
			expert := l.localExpert(m.child("mlp.experts"), j, local)
			if r%sharing > 0 {
				expert.DownBias = verify.Weight{}
			}
			held.Experts = append(held.Experts, expert)
		}
		out.Ranks = append(out.Ranks, held)
	}
}

// localExpert returns expert j of the count that a rank holds, in whichever form they are stored.
func (l *layer) localExpert(experts module, j, count int) verify.MLP {
	hidden, gated := l.spec.MoE.ExpertInput(l.Spec.Hidden), l.spec.MoE.Activation.Gated()
	if l.Global {
		experts.index = append(slices.Clone(experts.index), j)
		return mlp(experts.child("experts"), "", gated)
	}
	if !experts.get("weight1").Absent() {
		fc1 := experts.viewed("weight1", count, hidden, -1).Select(0, j).Transpose()
		fc2 := experts.viewed("weight2", count, -1, hidden).Select(0, j).Transpose()
		return gatedHalves(verify.MLP{Up: fc1, Down: fc2}, gated)
	}
	if !experts.get("linear_fc1.weight0").Absent() {
		return mlp(experts, fmt.Sprint(j), gated)
	}
	return mlp(experts.child(fmt.Sprint("local_experts.", j)), "", gated)
}

// viewed is torch's Tensor.view, in which -1 stands for the size that is left.
func (m module) viewed(name string, shape ...int) verify.Weight {
	view := m.state[m.prefix+name].Chunks()[0].View
	for axis := range shape {
		if shape[axis] == -1 {
			shape[axis] = view.Shape.Elements() / -tensor.Shape(shape).Elements()
		}
	}
	view, err := view.Reshape(shape)
	if err != nil {
		return verify.Invalid(err)
	}
	return verify.FromView(view)
}
