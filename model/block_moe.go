package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// MoEBlock is a router, routed experts and any shared experts.
const MoEBlock BlockKind = "moe"

// MoE describes a block of routed experts.
type MoE struct {
	// Experts counts the real experts. ZeroExperts follow them in the router, own no weights,
	// and return their input.
	Experts, ZeroExperts int
	Width                int
	Activation           Activation
	// Latent, unless 0, is the width to which the routed experts' input is projected, and from which their sum is projected back.
	Latent int
	// Bias says that the routed experts' projections have biases.
	Bias bool
	// Shared is the total width of the shared experts, or 0. SharedScale multiplies their
	// output by the sigmoid of a learned projection.
	Shared      int
	SharedScale bool
	Router      Router
}

// Activation is what a routed expert applies between its projections.
type Activation struct {
	Kind ActivationKind
	// Alpha and Limit belong to ClampedSwiGLU, and Limit to LimitedSwiGLU too.
	Alpha, Limit float64
}

// ActivationKind names an activation function.
type ActivationKind string

// The activation functions.
const (
	SwiGLU        ActivationKind = "swiglu"         // silu(gate) * up
	ClampedSwiGLU ActivationKind = "clamped-swiglu" // g*sigmoid(Alpha*g) * (u+1), g = min(gate, Limit), u = clamp(up, ±Limit)
	LimitedSwiGLU ActivationKind = "limited-swiglu" // silu(g) * u, with the same g and u; shared experts have it too
	GeGLU         ActivationKind = "geglu-tanh"     // gelu(gate) * up; shared experts have it too
	GELU          ActivationKind = "gelu-tanh"      // gelu(up), with no gate
	SquaredReLU   ActivationKind = "squared-relu"   // relu(up)², with no gate; shared experts have it too
)

// Gated reports whether experts with this activation have a gate projection.
func (a Activation) Gated() bool { return a.Kind != GELU && a.Kind != SquaredReLU }

// SharedActivation returns the activation of the shared experts.
func (m *MoE) SharedActivation() Activation {
	if m.Activation.Kind == LimitedSwiGLU || m.Activation.Kind == SquaredReLU || m.Activation.Kind == GeGLU {
		return m.Activation
	}
	return Activation{Kind: SwiGLU}
}

// ExpertInput returns the width of what a routed expert takes and gives.
func (m *MoE) ExpertInput(hidden int) int { return cmp.Or(m.Latent, hidden) }

func (s sizes) expertInput() int { return s.MoE.ExpertInput(s.hidden) }
func (m *MoE) gatedShared() bool { return m.Shared > 0 && m.SharedActivation().Gated() }

// Router scores all experts, picks the TopK of score plus selection bias, and weights each by its
// score alone. Top-k followed by softmax is the same function as Softmax with Renormalise.
type Router struct {
	TopK int
	// Sigmoid and SqrtSoftplus score each expert alone. Otherwise the scores are a softmax.
	Sigmoid, SqrtSoftplus bool
	// Hashed takes the choice from a table of tokens, so that the layer has no selection bias.
	Hashed bool
	// LogitBias is added before scoring; SelectionBias after, for the choice only.
	LogitBias, SelectionBias bool
	// The choice is confined to the best TopGroups of Groups, each scored by its best two experts.
	// Both are 0 when there is no such limit.
	Groups, TopGroups int
	// GroupsByBest scores a group by its best expert alone.
	GroupsByBest bool
	Renormalise  bool
	// Scale multiplies the weights; it is 1 when the model has no such factor.
	Scale float64
	// ScaleInput applies the weight to the expert's input instead of its output.
	ScaleInput bool
}

// The roles of an MoE block.
const (
	RouterWeight  Role = "router"
	RouterBias    Role = "router bias"
	SelectionBias Role = "selection bias"
	HashTable     Role = "hash table" // the experts of each token
	LatentDown    Role = "latent down"
	LatentUp      Role = "latent up"
	SharedGate    Role = "shared gate"
	SharedUp      Role = "shared up"
	SharedDown    Role = "shared down"
	SharedScale   Role = "shared scale"
)

// The roles of a routed expert.
const (
	Gate     Role = "gate"
	Up       Role = "up"
	Down     Role = "down"
	GateBias Role = "gate bias"
	UpBias   Role = "up bias"
	DownBias Role = "down bias"
)

var (
	inMoE    = module{path: Names.moe}
	inRouter = module{path: func(n Names) string { return n.moe() + "." + cmp.Or(n.Router, "gate") }}
	inShared = module{path: func(n Names) string { return n.moe() + "." + cmp.Or(n.Shared, "shared_experts") }}
	inExpert = module{path: func(n Names) string { return n.moe() + ".experts" }, ofExpert: true}
)

var moeDef = blockDef{
	kind:      MoEBlock,
	in:        func(l *Layer) bool { return l.MoE.Experts != 0 },
	field:     func(l *Layer) any { return &l.MoE },
	normalise: func(l *Layer, hidden int) error { return l.MoE.normalise(hidden) },
	splits:    func(l *Layer) Splits { return l.MoE.splits() },
	params: slices.Concat([]paramDef{
		{MLPNorm, ClassNorm, inMLPNorm, "weight", func(s sizes) tensor.Shape { return shapeIf(!s.Double, s.hidden) }},
		{RouterWeight, ClassMatrix, inRouter, "weight", func(s sizes) tensor.Shape { return shape(s.MoE.routed(), s.hidden) }},
		{RouterBias, ClassVector, inRouter, "bias", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Router.LogitBias, s.MoE.routed()) }},
		{SelectionBias, ClassSelection, inRouter, "e_score_correction_bias", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Router.HasSelectionBias(), s.MoE.routed()) }},
		{HashTable, ClassIndex, inRouter, "tid2eid", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Router.Hashed, s.spec.Vocab, s.MoE.Router.TopK) }},
		{LatentDown, ClassProjection, inMoE, "fc1_latent_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Latent > 0, s.MoE.Latent, s.hidden) }},
		{LatentUp, ClassProjection, inMoE, "fc2_latent_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Latent > 0, s.hidden, s.MoE.Latent) }},
		{SharedGate, ClassProjection, inShared, "gate_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.MoE.gatedShared(), s.MoE.Shared, s.hidden) }},
		{SharedUp, ClassProjection, inShared, "up_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Shared > 0, s.MoE.Shared, s.hidden) }},
		{SharedDown, ClassProjection, inShared, "down_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Shared > 0, s.hidden, s.MoE.Shared) }},
		{SharedScale, ClassMatrix, inMoE, "shared_expert_gate.weight", func(s sizes) tensor.Shape { return shapeIf(s.MoE.SharedScale, 1, s.hidden) }},
		{Gate, ClassProjection, inExpert, "gate_proj.weight", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Activation.Gated(), s.MoE.Width, s.expertInput()) }},
		{Up, ClassProjection, inExpert, "up_proj.weight", func(s sizes) tensor.Shape { return shape(s.MoE.Width, s.expertInput()) }},
		{Down, ClassProjection, inExpert, "down_proj.weight", func(s sizes) tensor.Shape { return shape(s.expertInput(), s.MoE.Width) }},
		{GateBias, ClassVector, inExpert, "gate_proj.bias", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Bias && s.MoE.Activation.Gated(), s.MoE.Width) }},
		{UpBias, ClassVector, inExpert, "up_proj.bias", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Bias, s.MoE.Width) }},
		{DownBias, ClassVector, inExpert, "down_proj.bias", func(s sizes) tensor.Shape { return shapeIf(s.MoE.Bias, s.hidden) }},
	}, MLPHyper().params(inLayer, "hc_ffn_", blockHyperSizes), sandwichParams),
}

// HasSelectionBias reports whether the router has that parameter.
func (r *Router) HasSelectionBias() bool { return r.SelectionBias && !r.Hashed }

// routed counts the router's rows.
func (m *MoE) routed() int { return m.Experts + m.ZeroExperts }

func (m *MoE) splits() Splits {
	splits := Splits{TP: m.Shared, EP: gcd(m.Experts, m.ZeroExperts), ETP: m.Width}
	if m.Bias {
		splits.ETP = 1 // Megatron cannot split such experts.
	}
	return splits
}

func (m *MoE) normalise(hidden int) error {
	m.Activation.Kind = cmp.Or(m.Activation.Kind, SwiGLU)
	switch m.Activation.Kind {
	case ClampedSwiGLU:
	case LimitedSwiGLU:
		m.Activation.Alpha = 0
	default:
		m.Activation = Activation{Kind: m.Activation.Kind}
	}
	switch r := m.Router; {
	case r.SqrtSoftplus && m.ZeroExperts > 0:
		return errors.New("a router with sqrt(softplus) scores cannot have zero experts")
	case r.SqrtSoftplus && r.Sigmoid, r.Hashed && !r.SqrtSoftplus:
		return errors.New("a hash table needs sqrt(softplus) scores, which exclude sigmoid scores")
	}
	if m.Latent != 0 && (m.Bias || m.ZeroExperts > 0) {
		return errors.New("latent experts go with neither biases nor zero experts")
	}
	m.SharedScale = m.SharedScale && m.Shared > 0
	return cmp.Or(
		inRange("the number of experts", m.Experts, 1, MaxExperts),
		inRange("the number of zero experts", m.ZeroExperts, 0, MaxExperts),
		inRange("the expert width", m.Width, 1, min(maxSize, maxLayerElements/hidden/max(m.routed(), 1))),
		inRange("the experts' latent width", m.Latent, 0, min(maxSize, maxLayerElements/max(m.Width, 1)/max(m.routed(), 1))),
		inRange("the shared width", m.Shared, 0, maxSize),
		finite("an activation setting", m.Activation.Alpha, m.Activation.Limit),
		m.Router.normalise(m.routed()),
	)
}

func (r *Router) normalise(routed int) error {
	r.Scale = cmp.Or(r.Scale, 1)
	r.Groups, r.TopGroups = groupLimit(r.Groups, r.TopGroups)
	if r.GroupsByBest = r.GroupsByBest && r.Groups > 0; r.Groups > 0 {
		if routed%r.Groups != 0 || routed/r.Groups < 2 {
			return fmt.Errorf("%d experts do not form %d equal groups of two or more", routed, r.Groups)
		}
		if err := inRange("the number of groups chosen", r.TopGroups, 1, r.Groups); err != nil {
			return err
		}
		routed = routed / r.Groups * r.TopGroups
	}
	return cmp.Or(inRange("the number of experts for each token", r.TopK, 1, routed), finite("the router's scale", r.Scale))
}

// groupLimit returns zeros for a limit that excludes no expert.
func groupLimit(groups, top int) (int, int) {
	if groups <= 1 || top == groups {
		return 0, 0
	}
	return groups, top
}
