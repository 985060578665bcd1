// Package model owns the logical model: the Spec that describes an architecture in neutral terms,
// the parameters that follow from it, the families that map it to and from Hugging Face, and edits
// such as zero experts. It knows nothing of files.
package model

import "slices"

// Spec describes an architecture layer by layer. Two Specs that compute the same function from the
// same parameters are equal field by field: a setting that has no effect is left at zero.
type Spec struct {
	Hidden int
	Vocab  int
	// VocabPadded says that the true vocabulary is unknown, so Vocab counts padding rows too.
	VocabPadded bool
	// Tied says that the embedding is also the head.
	Tied         bool
	NormEps      float64
	MaxPositions int
	Layers       []Layer
	// MTP lists the multi-token-prediction layers, which are numbered after Layers.
	MTP []Layer
}

// Layer is attention followed by a dense MLP or an MoE block.
type Layer struct {
	Attention Attention
	// Dense is the width of the dense SwiGLU MLP, or 0.
	Dense int
	// MoE is the zero value in a dense layer.
	MoE MoE
	// Double marks a block of two sublayers, each with attention and a dense MLP. The MoE reads the
	// first MLP's input, and its output is added after the second MLP.
	Double bool
}

// Attention describes grouped-query attention, or latent attention if Latent.KVRank is set.
type Attention struct {
	Heads, KVHeads int
	// HeadDim is the width of a query or key head. In latent attention its last Rope.Dim channels
	// are rotated; otherwise its first.
	HeadDim          int
	QKVBias, OutBias bool
	QKNorm           QKNorm
	// ClipQKV clamps queries, keys and values, after any norm. 0 is no clamp.
	ClipQKV float64
	Sinks   bool
	// Window is the number of positions that a token sees, itself included. Chunk confines
	// attention to runs of that length. 0 is no limit.
	Window, Chunk int
	// Bidirectional lets a token see those after it too.
	Bidirectional bool
	Rope          Rope
	// Temperature scales queries by 1 + Scale*log1p(floor((position+1)/Floor)).
	Temperature Temperature
	Latent      Latent
}

// QKNorm is the kind of RMS norm applied to queries and keys.
type QKNorm string

// The kinds of QKNorm. The zero value is none.
const (
	QKNormPerHead    QKNorm = "per-head"   // before RoPE, weights one head wide
	QKNormAllHeads   QKNorm = "all-heads"  // before RoPE, over all heads at once
	QKNormWeightless QKNorm = "weightless" // after RoPE, per head
)

// Temperature is Llama 4's query scaling in layers without RoPE. The zero value is none.
type Temperature struct{ Floor, Scale float64 }

// Latent describes multi-head latent attention.
type Latent struct {
	// QRank is 0 if queries are projected straight from the hidden state.
	QRank, KVRank int
	ValueDim      int
	NormEps       float64
	// Rescale multiplies queries by sqrt(Hidden/QRank) and the normed KV latent by sqrt(Hidden/KVRank).
	Rescale bool
}

// Rope describes rotary positions. The zero value is none.
type Rope struct {
	Dim   int
	Theta float64
	// Interleaved pairs adjacent channels; otherwise channel i pairs with i + Dim/2.
	Interleaved bool
	Scaling     RopeScaling
}

// RopeScaling stretches RoPE for long contexts, with the meaning that transformers gives each
// setting. The zero value is none.
type RopeScaling struct {
	// Kind is the rope_type: "yarn", "llama3", "linear", or one that can be carried but not run.
	Kind              string
	Factor            float64
	OriginalPositions int
	// YaRN. Mscale, MscaleAllDim and AttentionFactor are 0 when not given.
	BetaFast, BetaSlow   float64
	Mscale, MscaleAllDim float64
	AttentionFactor      float64
	Truncate             bool
	// Llama 3.
	LowFreqFactor, HighFreqFactor float64
}

// MoE describes a block of routed experts.
type MoE struct {
	// Experts counts the real experts. ZeroExperts follow them in the router, own no weights,
	// and return their input.
	Experts, ZeroExperts int
	Width                int
	Activation           Activation
	// Bias says that the routed experts' projections have biases.
	Bias bool
	// Shared is the total width of the SwiGLU shared experts, or 0. SharedScale multiplies their
	// output by the sigmoid of a learned projection.
	Shared      int
	SharedScale bool
	Router      Router
}

// Activation is what a routed expert applies between its projections.
type Activation struct {
	Kind ActivationKind
	// Alpha and Limit belong to ClampedSwiGLU.
	Alpha, Limit float64
}

// ActivationKind names an activation function.
type ActivationKind string

// The activation functions.
const (
	SwiGLU        ActivationKind = "swiglu"         // silu(gate) * up
	ClampedSwiGLU ActivationKind = "clamped-swiglu" // g*sigmoid(Alpha*g) * (u+1), g = min(gate, Limit), u = clamp(up, ±Limit)
	GELU          ActivationKind = "gelu-tanh"      // gelu(up), with no gate
)

// Gated reports whether experts with this activation have a gate projection.
func (a Activation) Gated() bool { return a.Kind != GELU }

// Router scores all experts, picks the TopK of score plus selection bias, and weights each by its
// score alone. Top-k followed by softmax is the same function as Softmax with Renormalise.
type Router struct {
	TopK    int
	Sigmoid bool // softmax otherwise
	// LogitBias is added before scoring; SelectionBias after, for the choice only.
	LogitBias, SelectionBias bool
	// The choice is confined to the best TopGroups of Groups, each scored by its best two experts.
	// Both are 0 when there is no such limit.
	Groups, TopGroups int
	Renormalise       bool
	// Scale multiplies the weights; it is 1 when the model has no such factor.
	Scale float64
	// ScaleInput applies the weight to the expert's input instead of its output.
	ScaleInput bool
}

// Clone returns a copy that shares nothing with s.
func (s *Spec) Clone() *Spec {
	clone := *s
	clone.Layers, clone.MTP = slices.Clone(s.Layers), slices.Clone(s.MTP)
	return &clone
}

// Layer returns layer i, counting on into MTP.
func (s *Spec) Layer(i int) *Layer {
	if i < len(s.Layers) {
		return &s.Layers[i]
	}
	return &s.MTP[i-len(s.Layers)]
}

// Sublayers returns the number of attention blocks in the layer.
func (l *Layer) Sublayers() int {
	if l.Double {
		return 2
	}
	return 1
}

// IsLatent reports whether the attention is multi-head latent attention.
func (a *Attention) IsLatent() bool { return a.Latent.KVRank > 0 }

// ValueDim returns the width of a value head.
func (a *Attention) ValueDim() int {
	if a.IsLatent() {
		return a.Latent.ValueDim
	}
	return a.HeadDim
}
