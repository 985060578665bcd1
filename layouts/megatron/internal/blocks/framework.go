package blocks

// A Framework says how a fork of Megatron-LM builds its modules. False is as Megatron-LM does.
type Framework struct {
	// Name is what messages call it.
	Name string
	// JoinsLatents keeps both down projections of latent attention whole in linear_qkv, and fuses no
	// latent's norm. RescalesLatents says that it can rescale them.
	JoinsLatents, RescalesLatents bool
	// NeedsKVHeadPerRank says that tensor ranks cannot share a key-value head.
	NeedsKVHeadPerRank bool
	// OnlyYarn says that RoPE is scaled by rope_scaling_type, which has YaRN for every attention, and nothing else.
	OnlyYarn bool
	// HasSoftmaxTopK says that it has the router SoftmaxTopK.
	HasSoftmaxTopK bool
	// SkipsShared says that a layer with zero experts never calls its shared experts.
	SkipsShared bool
	// SharedGateKey is the arg that scales the shared experts' output.
	SharedGateKey string
	// MTPFinalNorm names the final norm of MTP layer %d, and FinalNormWithMTP that of a model that has such layers.
	MTPFinalNorm, FinalNormWithMTP string
}

// The forms in which a rank stores its experts.
const (
	Sequential    = "sequential"
	TEGrouped     = "te-grouped"
	LegacyGrouped = "legacy-grouped"
)

// The names of an MTP layer's transformer layer. The second is newer, and for torch files only.
const (
	MTPTransformerLayer = "transformer_layer"
	MTPModelLayer       = "mtp_model_layer"
)

// Dialect holds the choices, other than the grid, that decide names and shapes.
type Dialect struct {
	// Dist says that the tensors are the global ones of torch_dist.
	Dist bool
	// TE says that Transformer Engine's layer spec is used, not the local one.
	TE   bool
	Form string
	// VocabMultiple times TP divides the padded vocabulary. 0 is no padding.
	VocabMultiple int
	// ExtendEP makes tensor ranks deal out whole experts instead of cutting each one.
	ExtendEP  bool
	MTPModule string
	// Numbered gives each layer of torch_dist keys of its own, even if all are alike.
	Numbered bool
}
