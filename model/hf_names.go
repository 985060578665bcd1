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

// module is where a tensor lies in a Hugging Face model.
type module struct {
	// path returns its name inside a layer, and is nil for the layer itself.
	path func(Names) string
	// numbered modules come once for each sublayer, and those ofExpert once for each routed expert.
	numbered, ofExpert bool
	// outer is the model itself.
	outer bool
}

var inModel, inLayer = module{outer: true}, module{}

func named(path string) func(Names) string { return func(Names) string { return path } }

func (n Names) moe() string { return cmp.Or(n.MoE, "mlp") }

// Layer returns what the names of a layer's tensors begin with, such as "model.layers.3.".
func (n Names) Layer(layer int) string { return n.Prefix + "model.layers." + strconv.Itoa(layer) + "." }

// ExpertModule returns what the names of a layer's routed experts begin with.
func (n Names) ExpertModule(layer int) string {
	return n.Layer(layer) + inExpert.path(n) + "."
}

// Of returns the name of a parameter's own tensor, whether or not the architecture has it.
func (n Names) Of(spec *Spec, p Param) string {
	row, _ := spec.find(p)
	row = cmp.Or(row, p.Role.first())
	name, module := cmp.Or(n.Roles[p.Role], row.name), row.module
	switch layer := spec.sizesAt(p.Layer).Layer; {
	case module.outer:
		return n.Prefix + name
	case module.path == nil:
		return n.Layer(p.Layer) + name
	case module.ofExpert:
		name = strconv.Itoa(p.Expert) + "." + name
	case module.numbered && layer != nil && layer.Double:
		name = strconv.Itoa(p.Sublayer) + "." + name
	}
	return n.Layer(p.Layer) + module.path(n) + "." + name
}
