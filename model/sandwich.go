package model

import (
	"errors"

	"github.com/moeckpt/moeckpt/tensor"
)

// JoinSandwich is Gemma 4's. Each block's output is normed before it is added, and at the end of the layer the stream is
// multiplied by LayerScale. In the MoE block the router, the routed experts and the shared expert each norm the stream
// for themselves, and the outputs of the last two are normed before they are summed.
const JoinSandwich Join = "sandwich"

// The roles that a layer has only with JoinSandwich. There MLPNorm is the routed experts' own.
const (
	PostAttentionNorm Role = "post attention norm"
	RouterNorm        Role = "router norm" // which is also divided by sqrt(Hidden)
	ExpertScale       Role = "expert scale"
	SharedNorm        Role = "shared norm"
	PostSharedNorm    Role = "post shared norm"
	PostRoutedNorm    Role = "post routed norm"
	PostMLPNorm       Role = "post mlp norm"
	LayerScale        Role = "layer scale"
)

var sandwichParams = []paramDef{
	{RouterNorm, ClassNorm, inLayer, "router.scale", sandwichVector},
	{ExpertScale, ClassNorm, inLayer, "router.per_expert_scale", func(s sizes) tensor.Shape { return shapeIf(s.Sandwich, s.MoE.Experts) }},
	{SharedNorm, ClassNorm, inLayer, "pre_feedforward_layernorm.weight", sandwichVector},
	{PostSharedNorm, ClassNorm, inLayer, "post_feedforward_layernorm_1.weight", sandwichVector},
	{PostRoutedNorm, ClassNorm, inLayer, "post_feedforward_layernorm_2.weight", sandwichVector},
	{PostMLPNorm, ClassNorm, inLayer, "post_feedforward_layernorm.weight", sandwichVector},
	{LayerScale, ClassNorm, inLayer, "layer_scalar", func(s sizes) tensor.Shape { return shapeIf(s.Sandwich, 1) }},
}

func sandwichVector(s sizes) tensor.Shape { return shapeIf(s.Sandwich, s.hidden) }

func (l *Layer) checkSandwich() error {
	if l.Sandwich && (!l.Attention.IsHybrid() || l.MoE.Shared == 0 || l.MoE.ZeroExperts+l.MoE.Latent > 0 || l.Double || l.Hyper.Streams > 0) {
		return errors.New("sandwich norms need hybrid attention, a shared expert, neither zero nor latent experts, and a plain residual stream")
	}
	return nil
}
