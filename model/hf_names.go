package model

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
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
	// Body follows it in the names of all but the head, and is "model." by default.
	Body string
	// Layers precedes a layer's number. It is Body and "layers." by default.
	Layers string
	// Modules renames modules of a layer, as "self_attn" to "mixer" or "mlp.experts" to "experts".
	Modules map[string]string
	// Paths gives a tensor's whole name after its layer's number, or after Prefix if it is in no layer.
	Paths map[Role]string
	MTP   MTPNames
	// Variants are other names under which the family's models have been saved. They are read, never written.
	Variants []Names
	// MoE and Dense name a layer's MLP module, by default "mlp". FusedMoE replaces MoE where the
	// experts are fused.
	MoE, FusedMoE, Dense string
	// Router and Shared name modules inside MoE, by default "gate" and "shared_experts".
	Router, Shared string
	// Roles renames tensors inside their module, as Gate from "gate_proj.weight" to "w1.weight".
	Roles   map[Role]string
	Experts ExpertForm
	// SinglyIfQuantised says that quantised releases store the experts one by one, whatever Experts says.
	SinglyIfQuantised bool
	// ByKeyHead says that a delta net has two input projections, whose rows are grouped by key head: one
	// for DeltaQKV and DeltaGate, and one for DeltaBeta and DeltaAlpha.
	ByKeyHead bool
	// ZeroExpertRows says that zero experts have a gate and an up matrix, which nothing reads.
	ZeroExpertRows bool
	// EmptyShared says that an MoE block without a shared expert has one of width 0, and
	// EmptySharedScale that this lies behind a gate.
	EmptyShared, EmptySharedScale bool
	// SelectionBiasAsRow says that it is stored as a matrix of one row.
	SelectionBiasAsRow bool

	// depth counts the layers before the MTP layers. It is 0 if that is not known.
	depth int
}

// Names returns the names under which the config's family is published.
func (c *Config) Names() (Names, error) {
	family, err := c.family()
	if err != nil {
		return Names{}, err
	}
	names := family.Names
	if c.text() != c.root && names.Body == "" {
		names.Prefix = cmp.Or(names.Prefix, "language_model.")
	}
	if blueprint, err := family.read(c); err == nil {
		names.depth = blueprint.Depth
	}
	return names, nil
}

// inMemory adds as a variant the names of transformers' modules, which are what a trainer saves.
func (n Names) inMemory(change func(*Names)) Names {
	variant := n
	change(&variant)
	n.Variants = append(slices.Clip(n.Variants), variant)
	return n
}

// For returns the names as they apply to an architecture, whose depth says where the MTP layers begin.
func (n Names) For(spec *Spec) Names {
	n.depth = len(spec.Layers)
	return n
}

// Published returns its family's names with the experts in the form in which such a model is published.
func (m *Model) Published(names Names) Names {
	if names.SinglyIfQuantised && m.Quantised() {
		names.Experts = PerExpert
	}
	names.MTP.PerExpert = names.MTP.PerExpert && !m.StackedMTP
	return names
}

// Fused returns the names of the same model with its experts fused.
func (n Names) Fused() Names {
	n.Experts, n.MoE, n.MTP.PerExpert = Fused, cmp.Or(n.FusedMoE, n.MoE), false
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

func (n Names) body() string   { return cmp.Or(n.Body, "model.") }
func (n Names) layers() string { return cmp.Or(n.Layers, n.body()+"layers.") }

func (n Names) modulePath(m module) string {
	path := m.path(n)
	return cmp.Or(n.Modules[path], path)
}

// Layer returns what the names of a layer's tensors begin with, such as "model.layers.3.".
func (n Names) Layer(layer int) string { return n.layerWith(layer, "") }

// layerWith is Layer for the tensor in one role.
func (n Names) layerWith(layer int, role Role) string {
	if n.MTP.Layers == "" || !n.isMTP(layer) {
		return n.Prefix + n.layers() + strconv.Itoa(layer) + "."
	}
	number := layer - n.depth
	if n.MTP.Split {
		if number *= 2; role.endsLayer() {
			number++
		}
	}
	return n.Prefix + n.MTP.Layers + strconv.Itoa(number) + "."
}

// LayerOf returns the number of the layer in which a tensor of this name lies, or -1.
func (n Names) LayerOf(name string) int {
	name, found := strings.CutPrefix(name, n.Prefix)
	if !found {
		return -1
	}
	if mtp := n.MTP.layerOf(name); mtp >= 0 {
		return n.depth + mtp
	}
	return numberAfter(name, n.layers())
}

// ExpertModule returns what the names of a layer's routed experts begin with.
func (n Names) ExpertModule(layer int) string {
	return n.layerWith(layer, Down) + n.modulePath(inExpert) + "."
}

// Of returns the name of a parameter's own tensor, whether or not the architecture has it.
func (n Names) Of(spec *Spec, p Param) string {
	n.depth = len(spec.Layers)
	row, _ := spec.find(p)
	row = cmp.Or(row, p.Role.first())
	name, module := cmp.Or(n.Roles[p.Role], row.name), row.module
	switch layer := spec.sizesAt(p.Layer).Layer; {
	case module.outer:
		if rest, inBody := strings.CutPrefix(name, "model."); inBody {
			name = n.body() + rest
		}
		return n.Prefix + cmp.Or(n.Paths[p.Role], name)
	case n.isMTP(p.Layer) && n.MTP.Paths[p.Role] != "":
		return n.Prefix + fillNumber(n.MTP.Paths[p.Role], p.Layer-n.depth)
	case module.path == nil || n.Paths[p.Role] != "":
		return n.layerWith(p.Layer, p.Role) + cmp.Or(n.Paths[p.Role], name)
	case module.ofExpert:
		name = strconv.Itoa(p.Expert) + "." + name
	case module.numbered && layer != nil && layer.Double:
		name = strconv.Itoa(p.Sublayer) + "." + name
	}
	return n.layerWith(p.Layer, p.Role) + n.modulePath(module) + "." + name
}
