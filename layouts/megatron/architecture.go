package megatron

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/model"
)

// architecture is a Spec as Megatron sees one: a single attention, dense width and MoE block, and
// patterns that say which layer has what.
type architecture struct {
	*model.Spec
	attention model.Attention
	dense     int
	moe       model.MoE
}

func allLayers(spec *model.Spec) []*model.Layer {
	layers := make([]*model.Layer, len(spec.Layers)+len(spec.MTP))
	for i := range layers {
		layers[i] = spec.Layer(i)
	}
	return layers
}

// summarise takes each setting from the first layer that has it.
func summarise(spec *model.Spec) *architecture {
	arch := &architecture{Spec: spec}
	a := &arch.attention
	for i, layer := range allLayers(spec) {
		if i == 0 {
			*a = layer.Attention
		}
		a.Rope, a.QKNorm = cmp.Or(a.Rope, layer.Attention.Rope), cmp.Or(a.QKNorm, layer.Attention.QKNorm)
		a.Window, a.Chunk = cmp.Or(a.Window, layer.Attention.Window), cmp.Or(a.Chunk, layer.Attention.Chunk)
		a.Temperature = cmp.Or(a.Temperature, layer.Attention.Temperature)
		arch.dense, arch.moe = cmp.Or(arch.dense, layer.Dense), cmp.Or(arch.moe, layer.MoE)
	}
	return arch
}

// marks returns a 1 for each layer that passes a test, and a 0 for the others.
func (arch *architecture) marks(test func(*model.Layer) bool) []int {
	marks := make([]int, len(arch.Layers))
	for i := range marks {
		if test(&arch.Layers[i]) {
			marks[i] = 1
		}
	}
	return marks
}

func (arch *architecture) sparse() []int {
	return arch.marks(func(l *model.Layer) bool { return l.MoE.Experts > 0 })
}

func (arch *architecture) noRope() []int {
	return arch.marks(func(l *model.Layer) bool { return l.Attention.Rope.Dim == 0 })
}

// alike reports whether a layer differs from the summary only in ways that a pattern can say.
func (arch *architecture) alike(layer *model.Layer) bool {
	a, all := layer.Attention, arch.attention
	if a.Rope.Dim == 0 && all.QKNorm == model.QKNormWeightless {
		a.QKNorm = all.QKNorm
	}
	a.Rope, a.Window, a.Chunk, a.Temperature = cmp.Or(a.Rope, all.Rope), cmp.Or(a.Window, all.Window), all.Chunk, all.Temperature
	return a == all && layer.Double == arch.Layers[0].Double &&
		cmp.Or(layer.Dense, arch.dense) == arch.dense && cmp.Or(layer.MoE, arch.moe) == arch.moe
}

// check refuses a model for which the framework has no place.
func (arch *architecture) check(k kind) error {
	if arch.moe.Experts == 0 {
		return errors.New("it has no experts")
	}
	for i, layer := range allLayers(arch.Spec) {
		if !arch.alike(layer) || i >= len(arch.Layers) && (layer.Dense > 0) != (arch.Layers[len(arch.Layers)-1].Dense > 0) {
			return fmt.Errorf("layer %d is built unlike the others", i)
		}
	}
	a, m := &arch.attention, &arch.moe
	biased := a.OutBias || m.Bias || m.Router.LogitBias
	allBiased := a.QKVBias && a.OutBias && m.Bias && m.Router.LogitBias
	switch {
	case biased && !allBiased, a.IsLatent() && a.QKVBias:
		return errors.New("it has biases on some linear layers only, and those can be on all of them or on grouped-query QKV alone")
	case (arch.dense > 0 || m.Shared > 0) && (biased || m.Activation.Kind != model.SwiGLU):
		return errors.New("its dense or shared MLPs differ from its experts in activation or biases")
	case a.Bidirectional:
		return errors.New("its attention is bidirectional (is_causal is false), and GPTModel's is causal")
	case a.Rope.Dim == 0:
		return errors.New("it has no rotary positions")
	case m.Router.Groups > 0 && !m.Router.Sigmoid && (m.Router.Renormalise || k == kindMindSpeed):
		return errors.New("its softmax router chooses among groups")
	case k == kindMindSpeed && (biased || a.Sinks):
		return fmt.Errorf("it has attention sinks or expert biases; use --to %s", kindTorch)
	case k == kindMindSpeed && a.IsLatent() && a.Latent.QRank == 0:
		return fmt.Errorf("its latent attention has no query rank; use --to %s", kindTorch)
	case k == kindMindSpeed:
		return nil
	case m.ZeroExperts > 0:
		return fmt.Errorf("it has zero experts; use --to %s", kindMindSpeed)
	case arch.Layers[0].Double:
		return fmt.Errorf("its blocks have two sublayers; use --to %s", kindMindSpeed)
	case m.Router.SelectionBias && !m.Router.Sigmoid:
		return fmt.Errorf("its softmax router has a selection bias; use --to %s", kindMindSpeed)
	}
	return nil
}

// A caveat is something to say if it applies.
type caveat struct {
	applies bool
	text    string
}

func applying(caveats ...caveat) (texts []string) {
	for _, c := range caveats {
		if c.applies {
			texts = append(texts, c.text)
		}
	}
	return texts
}

// skipsShared reports whether MindSpeed would never call the shared experts.
func (arch *architecture) skipsShared() bool { return arch.moe.ZeroExperts > 0 && arch.moe.Shared > 0 }

const skipsSharedText = "MindSpeed skips the shared experts of a model that has zero experts"

// A gap is a way in which the framework computes another function from the same weights.
type gap struct {
	// field is the part of the Spec that args lose by it, if they lose any.
	field   string
	applies bool
	text    string
}

// differences returns the texts of the gaps that apply.
func (arch *architecture) differences(k kind) (texts []string) {
	for _, gap := range arch.gaps(k) {
		if gap.applies {
			texts = append(texts, gap.text)
		}
	}
	return texts
}

func (arch *architecture) gaps(k kind) []gap {
	a, m, r, who := &arch.attention, &arch.moe, &arch.moe.Router, k.framework()
	scaling, perGroup := scalingGap(a.Rope.Scaling, k, a.IsLatent()), r.TopK/max(r.TopGroups, 1)
	return []gap{
		{"Rope.Interleaved", a.IsLatent() && !a.Rope.Interleaved, who + "'s latent attention rotates adjacent channels together, and the model's rotates halves"},
		{"Latent.Rescale", a.Latent.Rescale && k != kindMindSpeed, who + " does not rescale the latents of its attention, and the model does"},
		{"Latent.NormEps", a.IsLatent() && a.Latent.NormEps != arch.NormEps,
			fmt.Sprintf("%s gives the latent norms an epsilon of %v, and the model %v", who, arch.NormEps, a.Latent.NormEps)},
		{"", a.QKNorm == model.QKNormWeightless && slices.Contains(arch.noRope(), 1),
			who + " applies the QK norm in layers without RoPE too, and the model does not"},
		{"", a.QKNorm == model.QKNormAllHeads && a.Heads > 1,
			"the QK norm spans all heads, which Megatron-Bridge can run and plain " + who + " cannot"},
		{"Chunk", a.Chunk > 0, fmt.Sprintf("%s has no chunked attention, so it differs from the model beyond %d tokens", who, a.Chunk)},
		{"Temperature", a.Temperature.Scale != 0,
			fmt.Sprintf("%s has no attention temperature, so it differs from the model, whose attn_scale is %v, from %v tokens on", who, a.Temperature.Scale, a.Temperature.Floor)},
		{"ClipQKV", a.ClipQKV != 0, fmt.Sprintf("%s does not clip queries, keys and values, which the model does at %v", who, a.ClipQKV)},
		{"Rope.Theta", a.Rope.Theta != math.Trunc(a.Rope.Theta), fmt.Sprintf("--rotary-base is a whole number, and the model's is %v", a.Rope.Theta)},
		{"Rope.Scaling", scaling != "", scaling + "; it must be set in code"},
		{"", arch.skipsShared(), skipsSharedText},
		{"Router.Renormalise", r.Sigmoid && r.Renormalise != (r.TopK > 1),
			who + " renormalises sigmoid scores when top-k is above 1 and only then, and the model does otherwise"},
		{"", r.Groups > 0 && perGroup != 2,
			fmt.Sprintf("%s scores a group of experts by its best %d (topk / group_topk) and the model by its best 2, so they route some tokens differently", who, perGroup)},
		{"", m.Activation.Kind == model.GELU, who + " computes the exact GELU and the model its tanh approximation; they differ by up to 5e-4"},
		{"Activation.Alpha", m.Activation.Kind == model.ClampedSwiGLU && m.Activation.Alpha != quickGELUAlpha,
			fmt.Sprintf("%s's activation has alpha %v, and the model's %v", who, quickGELUAlpha, m.Activation.Alpha)},
		{"", r.ScaleInput && r.TopK > 1, fmt.Sprintf("%s runs --moe-apply-probs-on-input with top-1 only, and the model has top-%d", who, r.TopK)},
		{"", r.TopK == 1 && !r.Sigmoid && r.Renormalise && k != kindMindSpeed,
			who + " refuses a renormalised top-1 softmax, and --moe-router-pre-softmax would change the experts' weights"},
	}
}
