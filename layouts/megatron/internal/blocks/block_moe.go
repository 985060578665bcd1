package blocks

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func init() {
	register(model.MoEBlock, &kind{
		keys: `num_experts num_zero_experts moe_ffn_hidden_size moe_latent_size moe_layer_freq first_k_dense_replace n_shared_experts
			moe_shared_expert_intermediate_size moe_shared_expert_gate shared_expert_gate moe_apply_probs_on_input norm_topk_prob
			moe_router_topk moe_router_score_function moe_router_pre_softmax moe_router_enable_expert_bias moe_router_num_groups
			moe_router_group_topk moe_router_topk_scaling_factor ` + BalancingKey,
		read: readMoE, complete: completeMoE, describe: describeMoE, check: checkMoE, gaps: moeGaps, place: placeMoE,
		readMTP: func(_ *Reader, layer *model.Layer, _ int) { layer.MoE.Router.Hashed = false },
		alike:   moeAlike, startsNoStage: hashStartsNoStage,
		splits: func(arch *Architecture, _ Dialect, _ int) []split {
			return []split{{arch.MoE.Shared, "channels of the shared experts"}}
		},
	})
}

const (
	// BalancingKey names the kind of load balancing.
	BalancingKey = "moe_router_load_balancing_type"
	// SoftmaxTopK is a fork's value for it: softmax over all experts, an optional selection bias, and
	// renormalising only if norm_topk_prob is set.
	SoftmaxTopK = "softmax_topk"
)

func placeMoE(p *placer, b model.Block) {
	m := &p.settings().MoE
	if b.Norm != "" {
		p.norm(b.Norm, "pre_mlp_layernorm", "mlp.linear_fc1", false)
	}
	p.replicate("mlp.router.weight", model.RouterWeight)
	p.replicate("mlp.router.bias", model.RouterBias)
	p.replicate("mlp.router.per_expert_scale", model.ExpertScale)
	p.replicate("mlp.router.scale", model.RouterNorm)
	p.hashTable("mlp.router.tid2eid")
	if m.Router.HasSelectionBias() {
		p.replicate("mlp.router.expert_bias", model.SelectionBias)
		p.placed[len(p.placed)-1].DType = tensor.F32
	}
	p.replicate("mlp.fc1_latent_proj.weight", model.LatentDown)
	p.replicate("mlp.fc2_latent_proj.weight", model.LatentUp)
	p.routedExperts(m)
	if m.Shared > 0 {
		p.replicate("mlp.shared_experts.gate_weight", model.SharedScale)
		p.mlp("mlp.shared_experts", model.SharedGate, model.SharedUp, model.SharedDown)
	}
	p.sandwichNorms()
}

// An expertLinear holds one of the two linear layers of each local expert.
type expertLinear struct {
	name            string
	weights, biases []shard.Expr
}

func (p *placer) routedExperts(m *model.MoE) {
	fc1, fc2 := &expertLinear{name: "linear_fc1"}, &expertLinear{name: "linear_fc2"}
	count, linears := m.Experts/p.Experts.Of, []*expertLinear{fc1, fc2}
	for local := range count {
		p.at.Expert = p.Experts.Index*count + local
		fc1.weights = append(fc1.weights, p.fc1(p.Width, model.Gate, model.Up))
		fc2.weights = append(fc2.weights, p.Width.columns(p.param(model.Down)))
		if m.Bias {
			fc1.biases = append(fc1.biases, p.fc1(p.Width, model.GateBias, model.UpBias))
			fc2.biases = append(fc2.biases, p.param(model.DownBias))
		}
	}
	p.at.Expert = 0
	switch {
	case p.Dist:
		for _, l := range linears {
			p.add(disk.DistExperts+l.name+".weight", shard.Stack(l.weights...))
			if m.Bias {
				p.add(disk.DistExperts+l.name+".bias", shard.Stack(l.biases...))
			}
		}
	case p.Form == LegacyGrouped:
		// The declared shapes are not those of the memory, which is [experts, in, out].
		hidden, first, second := m.ExpertInput(p.Spec.Hidden), shard.Transpose(shard.Stack(fc1.weights...)), shard.Transpose(shard.Stack(fc2.weights...))
		p.add("mlp.experts.weight1", shard.Reshape(first, tensor.Shape{hidden, first.Shape().Elements() / hidden}))
		p.add("mlp.experts.weight2", shard.Reshape(second, tensor.Shape{second.Shape().Elements() / hidden, hidden}))
	case p.Form == TEGrouped:
		for _, l := range linears {
			for local := range count {
				p.expert(l, local, "mlp.experts.", strconv.Itoa(local))
			}
		}
	default:
		for local := range count {
			for _, l := range linears {
				p.expert(l, local, "mlp.experts.local_experts."+strconv.Itoa(local)+".", "")
			}
		}
	}
}

// expert places one local expert's linear layer.
func (p *placer) expert(l *expertLinear, local int, prefix, suffix string) {
	p.add(prefix+l.name+".weight"+suffix, l.weights[local])
	if l.biases != nil {
		p.add(prefix+l.name+".bias"+suffix, l.biases[local])
	}
}

func readMoE(a *Reader, spec *model.Spec) {
	if !a.On("num_experts") {
		return
	}
	m := model.MoE{
		Experts:     a.Size("num_experts", 1, args.MaxExperts),
		ZeroExperts: a.Size("num_zero_experts", 0, args.MaxExperts),
		Width:       a.Size("moe_ffn_hidden_size", 0, args.MaxSize),
		Latent:      a.Size("moe_latent_size", 0, args.MaxSize),
		Activation:  a.activation(),
		Bias:        a.On("add_bias_linear"),
		Shared:      a.Size("moe_shared_expert_intermediate_size", 0, args.MaxSize),
	}
	if m.Width == 0 {
		m.Width = a.Need("ffn_hidden_size", args.MaxSize)
	}
	m.Shared = cmp.Or(m.Shared, m.Width*a.Size("n_shared_experts", 0, args.MaxHeads))
	m.SharedScale = m.Shared > 0 && (a.On("moe_shared_expert_gate") || a.On("shared_expert_gate"))
	m.Router = a.router(m.Experts + m.ZeroExperts)
	if m.Shared > 0 && m.Activation.Kind != model.LimitedSwiGLU && m.Activation.Kind != model.GeGLU {
		a.plainActivation()
	}
	sparse := a.Pattern("moe_layer_freq", len(spec.Layers), true, func(layer, period int) bool { return layer%period == 0 })
	for i := a.Size("first_k_dense_replace", 0, args.MaxSize); i < len(sparse); i++ {
		if sparse[i] || a.pattern() != "" { // a hybrid model follows its pattern alone
			m.Router.Hashed = i < a.Size(hashLayersKey, 0, args.MaxLayers)
			spec.Layers[i].MoE = m
		}
	}
}

func (a *Reader) router(experts int) model.Router {
	r := model.Router{
		TopK:          a.Need("moe_router_topk", experts),
		LogitBias:     a.On("add_bias_linear"),
		SelectionBias: a.On("moe_router_enable_expert_bias"),
		Renormalise:   !a.On("moe_router_pre_softmax"),
		Scale:         cmp.Or(a.Number("moe_router_topk_scaling_factor", 1), 1),
		ScaleInput:    a.On("moe_apply_probs_on_input"),
	}
	switch a.Text("moe_router_score_function", "softmax") {
	case "softmax":
	case "sigmoid":
		r.Sigmoid, r.Renormalise = true, r.TopK > 1
	case "sqrtsoftplus":
		r.SqrtSoftplus, r.Renormalise = true, r.TopK > 1
	default:
		a.Reject("moe_router_score_function", "softmax, sigmoid or sqrtsoftplus")
	}
	// Some kinds of load balancing change the routing. A list of kinds can hold only losses.
	balancing, _ := a.Values[BalancingKey].(string)
	if balancing == SoftmaxTopK {
		r.Sigmoid, r.Renormalise = false, a.On("norm_topk_prob")
		return r
	}
	if !slices.Contains([]string{"", "none", "aux_loss", "seq_aux_loss", "global_aux_loss"}, balancing) {
		a.Reject("moe_router_load_balancing_type", "one that leaves the choice of experts alone, such as aux_loss")
	}
	groups := a.Size("moe_router_num_groups", 0, experts)
	if top := a.Size("moe_router_group_topk", groups, args.MaxExperts); top < groups {
		r.Groups, r.TopGroups, r.GroupsByBest = groups, top, !r.Sigmoid // as in DeepSeek-V2 and V3
		if experts%groups != 0 {
			a.Reject("moe_router_num_groups", "a divisor of the number of experts")
		}
		if !r.Sigmoid && r.Renormalise {
			a.Failf("moe_router_num_groups without moe_router_pre_softmax ranks groups by their logits; moeckpt cannot convert such a router")
		}
	}
	return r
}

// Scoring returns Megatron's name for a router's score function.
func Scoring(r *model.Router) string {
	return cond.Pick(r.Sigmoid, "sigmoid", cond.Pick(r.SqrtSoftplus, "sqrtsoftplus", "softmax"))
}

func completeMoE(_ *Reader, layer *model.Layer, _ int, config *Architecture) {
	m, want := &layer.MoE, &config.MoE
	if want.Router.Groups > 0 {
		m.Router.GroupsByBest = want.Router.GroupsByBest
	}
	if scoring := Scoring(&m.Router); scoring != "softmax" && scoring == Scoring(&want.Router) {
		m.Router.Renormalise = want.Router.Renormalise
	}
	if m.Activation.Kind == want.Activation.Kind {
		m.Activation.Alpha = want.Activation.Alpha
	}
}

// Sparse returns a 1 for each layer that has experts, and a 0 for the others.
func (arch *Architecture) Sparse() []int {
	return arch.marks(func(l *model.Layer) bool { return l.MoE.Experts > 0 })
}

func describeMoE(arch *Architecture, s *args.Settings) {
	m, r := &arch.MoE, &arch.MoE.Router
	s.Add("num_experts", m.Experts)
	s.Add("moe_ffn_hidden_size", m.Width)
	sparse := arch.Sparse()
	s.AddUnless("moe_layer_freq", cond.Pick[any](grid.AllEqual(sparse) && !arch.sharesIndexers() || IsHybrid(arch.Spec), 1, sparse), 1) // a list keeps the layers apart in torch_dist
	if hashed := arch.HashLayers(); hashed > 0 {
		s.Add(hashLayersKey, hashed)
	}
	s.Add("moe_shared_expert_intermediate_size", args.If(m.Shared > 0, m.Shared))
	s.Add(arch.Framework.SharedGateKey, m.SharedScale)
	s.Add("swiglu", m.Activation.Kind == model.SwiGLU || m.Activation.Kind == model.LimitedSwiGLU)
	s.Add("squared_relu", m.Activation.Kind == model.SquaredReLU)
	s.Add("moe_latent_size", args.If(m.Latent > 0, m.Latent))
	if m.Activation.Kind == model.ClampedSwiGLU {
		s.Add("quick_geglu", true)
		s.Add("glu_linear_offset", 1.0)
	}
	if m.Activation.Limit > 0 {
		s.Add("activation_func_clamp_value", m.Activation.Limit)
	}
	s.Add("moe_router_topk", r.TopK)
	s.AddUnless("moe_router_score_function", cond.Pick(arch.IsErnie(), "sigmoid", Scoring(r)), "softmax")
	s.Add("moe_router_pre_softmax", Scoring(r) == "softmax" && !r.Renormalise)
	s.Add("moe_router_enable_expert_bias", r.SelectionBias)
	s.Add("moe_router_num_groups", args.If(r.Groups > 0, r.Groups))
	s.Add("moe_router_group_topk", args.If(r.Groups > 0, r.TopGroups))
	s.Add("moe_router_topk_scaling_factor", args.If(r.Scale != 1, r.Scale))
	s.Add("moe_apply_probs_on_input", r.ScaleInput)
	if arch.Framework.HasSoftmaxTopK {
		s.Add("norm_topk_prob", r.Renormalise)
		if !r.Sigmoid {
			s.Add(BalancingKey, SoftmaxTopK)
		}
	}
}

func checkMoE(arch *Architecture) error {
	switch m := &arch.MoE; {
	case arch.Dense > 0 && (m.Bias || m.Activation != arch.denseLayer().MLPActivation()), m.Shared > 0 && (m.Bias || m.Activation != m.SharedActivation()):
		return errors.New("its dense or shared MLPs differ from its experts in activation or biases")
	case m.Router.Groups > 0 && !m.Router.Sigmoid && (m.Router.Renormalise || arch.Framework.HasSoftmaxTopK):
		return errors.New("its softmax router chooses among groups")
	}
	return nil
}

// SkippedShared says that the framework would never call the shared experts, or is "" if it would.
func (arch *Architecture) SkippedShared() string {
	return cond.Text(arch.Framework.SkipsShared && arch.MoE.ZeroExperts > 0 && arch.MoE.Shared > 0,
		arch.Framework.Name+" skips the shared experts of a model that has zero experts")
}

func moeGaps(arch *Architecture) []gap {
	m, r, who := &arch.MoE, &arch.MoE.Router, arch.Framework.Name
	perGroup, best := r.TopK/max(r.TopGroups, 1), cond.Pick(r.GroupsByBest, 1, 2)
	return []gap{
		{"", arch.SkippedShared() != "", arch.SkippedShared()},
		arch.ernieGap(),
		{"", arch.NeedsExaoneProvider(), "only Megatron-Bridge builds dense MTP layers after a layer with experts, with its provider for EXAONE"},
		{"Router.Renormalise", Scoring(r) != "softmax" && r.Renormalise != (r.TopK > 1),
			who + " renormalises " + Scoring(r) + " scores when top-k is above 1 and only then, and the model does otherwise"},
		{"", r.Groups > 0 && perGroup != best,
			fmt.Sprintf("%s scores a group of experts by its best %d (topk / group_topk) and the model by its best %d, so they route some tokens differently", who, perGroup, best)},
		{"Router.GroupsByBest", r.Groups > 0 && r.GroupsByBest == r.Sigmoid,
			fmt.Sprintf("no arg says that the model scores a group of experts by its best %d, so an export needs --config", best)},
		{"", m.Activation.Kind == model.GELU, who + " computes the exact GELU and the model its tanh approximation; they differ by up to 5e-4"},
		{"Activation.Alpha", m.Activation.Kind == model.ClampedSwiGLU && m.Activation.Alpha != quickGELUAlpha,
			fmt.Sprintf("%s's activation has alpha %v, and the model's %v", who, quickGELUAlpha, m.Activation.Alpha)},
		{"", r.ScaleInput && r.TopK > 1, fmt.Sprintf("%s runs --moe-apply-probs-on-input with top-1 only, and the model has top-%d", who, r.TopK)},
		{"", r.TopK == 1 && Scoring(r) == "softmax" && r.Renormalise && !arch.Framework.HasSoftmaxTopK,
			who + " refuses a renormalised top-1 softmax, and --moe-router-pre-softmax would change the experts' weights"},
	}
}
