package blocks

import (
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
)

func init() { args.Map(hyperKey + " num_residual_streams mhc_sinkhorn_iterations") }

const (
	hyperKey = "enable_hyper_connections"
	// hyperEps is fixed in Megatron's code.
	hyperEps = 1e-6
)

func (a *Reader) hyper() model.Hyper {
	if !a.On(hyperKey) {
		return model.Hyper{}
	}
	return model.Hyper{Streams: a.Need("num_residual_streams", args.MaxHeads), Iterations: a.Need("mhc_sinkhorn_iterations", args.MaxSize), Eps: hyperEps}
}

func describeHyper(arch *Architecture, s *args.Settings) {
	h := arch.Layers[0].Hyper
	if s.Add(hyperKey, h.Streams > 0); h.Streams > 0 {
		s.Add("num_residual_streams", h.Streams)
		s.Add("mhc_sinkhorn_iterations", h.Iterations)
	}
}

// hyperConnections places those of a layer, which it registers after all its blocks.
func (p *placer) hyperConnections() {
	if p.settings().Join() != model.JoinHyper {
		return
	}
	for _, b := range p.settings().Blocks() {
		module, roles := cond.Pick(b.IsMixer(), "self_attention", "mlp")+"_hyper_connection.", b.Hyper()
		for i, name := range []string{"alpha_pre", "alpha_post", "alpha_res"} {
			p.add(module+name, Share{i, 3}.rows(p.param(roles.Scale)))
		}
		p.replicate(module+"bias", roles.Bias)
		p.replicate(module+"mapping_proj.weight", roles.Weight)
	}
}

// collapse places what makes one stream of all. These are a module's own parameters, so they precede its children's.
func (p *placer) collapse(module string, roles model.HyperRoles) {
	p.replicate(module+"hc_head_fn", roles.Weight)
	p.replicate(module+"hc_head_base", roles.Bias)
	p.replicate(module+"hc_head_scale", roles.Scale)
}
