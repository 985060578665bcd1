package model

import (
	"cmp"
	"strconv"
)

// ExpertForm is a way of storing a layer's routed experts in Hugging Face tensors.
type ExpertForm int

// The expert forms. E counts the experts, H is the hidden size and I the expert width.
const (
	// PerExpert is one tensor for each matrix of each expert.
	PerExpert ExpertForm = iota
	// Fused is gate_up_proj [E, 2I, H], the gate's rows first, and down_proj [E, H, I].
	Fused
	// Transposed is gate_up_proj [E, H, 2I], the gate's columns first, and down_proj [E, I, H].
	Transposed
	// Interleaved is Transposed with the gate in the even columns.
	Interleaved
)

// Names says what a family calls its Hugging Face tensors. The zero value has the usual names.
type Names struct {
	// Prefix precedes every name in a multimodal model.
	Prefix string
	// MoE and Dense name a layer's MLP module, by default "mlp". FusedMoE replaces MoE where the
	// experts are fused.
	MoE, FusedMoE, Dense string
	// Router and Shared name modules inside MoE, by default "gate" and "shared_experts".
	Router, Shared string
	// Roles renames tensors inside their module, as Gate from "gate_proj.weight" to "w1.weight".
	Roles   map[Role]string
	Experts ExpertForm
	// ZeroExpertRows says that zero experts have a gate and an up matrix, which nothing reads.
	ZeroExpertRows bool
	// EmptyShared says that an MoE block without a shared expert has one of width 0, and
	// EmptySharedScale that this lies behind a gate.
	EmptyShared, EmptySharedScale bool
}

// Names returns the names under which the config's family is published.
func (c *Config) Names() (Names, error) {
	family, err := c.family()
	if err != nil {
		return Names{}, err
	}
	names := family.Names
	if c.text() != c.root {
		names.Prefix = cmp.Or(names.Prefix, "language_model.")
	}
	return names, nil
}

// Fused returns the names of the same model with its experts fused.
func (n Names) Fused() Names {
	n.Experts, n.MoE = Fused, cmp.Or(n.FusedMoE, n.MoE)
	return n
}

// module is where a role's tensor lies.
type module int

const (
	inModel module = iota
	inLayer
	inAttentionNorm
	inAttention
	inMLPNorm
	inDense
	inMoE
	inRouter
	inShared
	inExpert
)

var usualNames = map[Role]struct {
	module module
	name   string
}{
	Embedding: {inModel, "model.embed_tokens.weight"},
	FinalNorm: {inModel, "model.norm.weight"},
	Head:      {inModel, "lm_head.weight"},

	AttentionNorm:   {inAttentionNorm, "weight"},
	Query:           {inAttention, "q_proj.weight"},
	Key:             {inAttention, "k_proj.weight"},
	Value:           {inAttention, "v_proj.weight"},
	Output:          {inAttention, "o_proj.weight"},
	QueryBias:       {inAttention, "q_proj.bias"},
	KeyBias:         {inAttention, "k_proj.bias"},
	ValueBias:       {inAttention, "v_proj.bias"},
	OutputBias:      {inAttention, "o_proj.bias"},
	QueryNorm:       {inAttention, "q_norm.weight"},
	KeyNorm:         {inAttention, "k_norm.weight"},
	Sinks:           {inAttention, "sinks"},
	QueryDown:       {inAttention, "q_a_proj.weight"},
	QueryLatentNorm: {inAttention, "q_a_layernorm.weight"},
	KVDown:          {inAttention, "kv_a_proj_with_mqa.weight"},
	KVLatentNorm:    {inAttention, "kv_a_layernorm.weight"},
	KVUp:            {inAttention, "kv_b_proj.weight"},

	MLPNorm:   {inMLPNorm, "weight"},
	DenseGate: {inDense, "gate_proj.weight"},
	DenseUp:   {inDense, "up_proj.weight"},
	DenseDown: {inDense, "down_proj.weight"},

	RouterWeight:  {inRouter, "weight"},
	RouterBias:    {inRouter, "bias"},
	SelectionBias: {inRouter, "e_score_correction_bias"},
	SharedGate:    {inShared, "gate_proj.weight"},
	SharedUp:      {inShared, "up_proj.weight"},
	SharedDown:    {inShared, "down_proj.weight"},
	SharedScale:   {inMoE, "shared_expert_gate.weight"},

	Gate:     {inExpert, "gate_proj.weight"},
	Up:       {inExpert, "up_proj.weight"},
	Down:     {inExpert, "down_proj.weight"},
	GateBias: {inExpert, "gate_proj.bias"},
	UpBias:   {inExpert, "up_proj.bias"},
	DownBias: {inExpert, "down_proj.bias"},

	MTPEmbeddingNorm: {inLayer, "enorm.weight"},
	MTPHiddenNorm:    {inLayer, "hnorm.weight"},
	MTPProjection:    {inLayer, "eh_proj.weight"},
	MTPFinalNorm:     {inLayer, "shared_head.norm.weight"},
}

// Layer returns what the names of a layer's tensors begin with, such as "model.layers.3.".
func (n Names) Layer(layer int) string { return n.Prefix + "model.layers." + strconv.Itoa(layer) + "." }

// ExpertModule returns what the names of a layer's routed experts begin with.
func (n Names) ExpertModule(layer int) string {
	return n.Layer(layer) + cmp.Or(n.MoE, "mlp") + ".experts."
}

// Of returns the name of a parameter's own tensor, whether or not the architecture has it.
func (n Names) Of(spec *Spec, p Param) string {
	usual := usualNames[p.Role]
	var layer Layer
	if p.Layer < len(spec.Layers)+len(spec.MTP) {
		layer = *spec.Layer(p.Layer)
	}
	if p.Role == Query && layer.Attention.Latent.QRank > 0 {
		usual.name = "q_b_proj.weight"
	}
	name := cmp.Or(n.Roles[p.Role], usual.name)
	moe, sublayer := cmp.Or(n.MoE, "mlp")+".", "."
	if layer.Double {
		sublayer = "." + strconv.Itoa(p.Sublayer) + "."
	}
	switch usual.module {
	case inModel:
		return n.Prefix + name
	case inExpert:
		return n.ExpertModule(p.Layer) + strconv.Itoa(p.Expert) + "." + name
	case inAttentionNorm:
		name = "input_layernorm" + sublayer + name
	case inAttention:
		name = "self_attn" + sublayer + name
	case inMLPNorm:
		name = "post_attention_layernorm" + sublayer + name
	case inDense:
		name = cmp.Or(n.Dense, "mlp") + sublayer + name
	case inMoE:
		name = moe + name
	case inRouter:
		name = moe + cmp.Or(n.Router, "gate") + "." + name
	case inShared:
		name = moe + cmp.Or(n.Shared, "shared_experts") + "." + name
	}
	return n.Layer(p.Layer) + name
}
