package blocks

import (
	"cmp"
	"errors"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
)

func init() {
	register(model.DeltaNetBlock, &kind{
		keys: `linear_attention_freq linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim
			linear_num_key_heads linear_num_value_heads`,
		variants: []string{deltaNetVariant, "gdn"},
		read:     readDeltaNet, describe: describeDeltaNet, check: checkDeltaNet, place: placeDeltaNet,
		splits: func(arch *Architecture, _ Dialect, _ int) []split {
			return []split{{arch.first[model.DeltaNetBlock].DeltaNet.KeyHeads, "key heads of the delta net"}}
		},
		numbered: true, needsTE: true,
		lessOne: []model.Role{model.DeltaStateNorm},
		rounded: []model.Role{model.DeltaStepBias, model.DeltaLogRate, model.DeltaStateNorm},
	})
}

// deltaNetVariant is the older name, which newer releases take too.
const deltaNetVariant = "gated_delta_net"

func placeDeltaNet(p *placer, b model.Block) {
	const module = "self_attention."
	d := &p.settings().DeltaNet
	qkv := func(role model.Role) []section {
		return p.sections(role, []string{"query", "key", "value"}, d.Keys(), d.Keys(), d.Values())
	}
	p.add(module+"dt_bias", p.Dense.rows(p.param(model.DeltaStepBias)))
	p.add(module+"A_log", p.Dense.rows(p.param(model.DeltaLogRate)))
	p.replicate(module+"in_proj.layer_norm_weight", b.Norm)
	p.fused(module+"in_proj.weight", append(qkv(model.DeltaQKV),
		section{"z", p.param(model.DeltaGate)}, section{"beta", p.param(model.DeltaBeta)}, section{"alpha", p.param(model.DeltaAlpha)}))
	p.fused(module+"conv1d.weight", qkv(model.DeltaConv))
	p.replicate(module+"out_norm.weight", model.DeltaStateNorm)
	p.add(module+"out_proj.weight", p.Dense.columns(p.param(model.DeltaOutput)))
}

func readDeltaNet(a *Reader, spec *model.Spec) {
	if !a.hasVariantOf(model.DeltaNetBlock) {
		return
	}
	if !a.Has("linear_attention_freq") {
		a.Failf("linear_attention_freq is not recorded")
	}
	if !a.On("swiglu") {
		a.Reject("swiglu", "True, since the delta net takes the MLPs' activation")
	}
	d := model.DeltaNet{
		KeyHeads: a.Need("linear_num_key_heads", args.MaxHeads), ValueHeads: a.Need("linear_num_value_heads", args.MaxHeads),
		KeyDim: a.Need("linear_key_head_dim", args.MaxSize), ValueDim: a.Need("linear_value_head_dim", args.MaxSize),
		Kernel: a.Need("linear_conv_kernel_dim", args.MaxSize),
	}
	for i, linear := range a.Pattern("linear_attention_freq", len(spec.Layers), false, func(layer, period int) bool { return (layer+1)%period != 0 }) {
		if linear {
			spec.Layers[i].DeltaNet = d
		}
	}
}

func describeDeltaNet(arch *Architecture, s *args.Settings) {
	d := &arch.first[model.DeltaNetBlock].DeltaNet
	s.Add(variantKey, deltaNetVariant)
	// A list, unlike a period, always makes torch_dist number the layers.
	s.Add("linear_attention_freq", arch.marks(func(l *model.Layer) bool { return l.DeltaNet.KeyHeads > 0 }))
	s.Add("linear_conv_kernel_dim", d.Kernel)
	s.Add("linear_key_head_dim", d.KeyDim)
	s.Add("linear_value_head_dim", d.ValueDim)
	s.Add("linear_num_key_heads", d.KeyHeads)
	s.Add("linear_num_value_heads", d.ValueHeads)
	arch.describeNoAttention(s, d.KeyHeads)
}

// describeNoAttention gives a model without attention the settings that Megatron wants all the same.
func (arch *Architecture) describeNoAttention(s *args.Settings, heads int) {
	if arch.Attention.Heads == 0 {
		s.Add("num_attention_heads", heads)
		s.Add("kv_channels", 2)
		s.Add("group_query_attention", false)
		s.Add("position_embedding_type", "none")
	}
}

func checkDeltaNet(arch *Architecture) error {
	notSiLU := arch.MoE.Experts > 0 && arch.MoE.Activation.Kind != model.SwiGLU || arch.Dense > 0 && arch.denseLayer().DenseActivation != ""
	return cmp.Or(
		cond.Pick(arch.Attention.OutBias || arch.MoE.Bias, errors.New("add_bias_linear would give its delta net biases too"), nil),
		cond.Pick(notSiLU, errors.New("its delta net would take the MLPs' activation, which is not SiLU"), nil),
	)
}
