package nanotron

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/model"
)

// blockRows is the block size of llamoe's sparse kernels. An expert's width is a multiple of it.
const blockRows = 128

// configFor returns the config under which nanotron computes spec. If it would hold the same weights
// but compute another function, that is an error or, with allowLossy, a warning.
func configFor(spec *model.Spec, allowLossy bool) (c *modelConfig, warnings []string, err error) {
	if spec == nil || len(spec.Layers) == 0 {
		return nil, nil, errors.New("nanotron holds llamoe and Qwen2-MoE, and this model's architecture is unknown")
	}
	if err := checkBlocks(spec); err != nil {
		return nil, nil, err
	}
	c = nearestConfig(spec)
	nearest := c.spec()
	reasons, fits := differences(spec, nearest), sameParameters(spec, nearest) && sameParameters(nearest, spec)
	name := "nanotron's Qwen2-MoE"
	if c.Llamoe.Is {
		name = "nanotron's llamoe"
	}
	why := strings.Join(reasons, "; ")
	if fits && len(reasons) > 0 { // the reasons are in plain words, but only this list is complete
		why += " (" + strings.Join(lostSettings(spec, nearest), "; ") + ")"
	}
	switch {
	case !fits:
		return nil, nil, fmt.Errorf("%s cannot express this model: %s", name, why)
	case len(reasons) > 0 && !allowLossy:
		return nil, nil, fmt.Errorf("%s cannot express this model: %s; --allow-lossy writes the weights all the same", name, why)
	case len(reasons) > 0:
		warnings = append(warnings, fmt.Sprintf("%s will compute another function from these weights: %s", name, why))
	}
	if c.Llamoe.Is && c.Intermediate%blockRows != 0 {
		return nil, nil, fmt.Errorf("%s cannot run experts of width %d; its kernels need a multiple of %d", name, c.Intermediate, blockRows)
	}
	return c, warnings, nil
}

// checkBlocks requires each layer to be a mixer and a feed-forward block, of kinds that have a placement.
func checkBlocks(spec *model.Spec) error {
	for i, layer := range spec.Layers {
		var kinds []string
		blocks := layer.Blocks()
		for _, block := range blocks {
			if blockPlacements[block.Kind] == nil {
				return fmt.Errorf("nanotron cannot express this model: it has no %s block, which layer %d needs", block.Kind, i)
			}
			kinds = append(kinds, string(block.Kind))
		}
		if len(blocks) != 2 || !blocks[0].IsMixer() || blocks[1].IsMixer() {
			return fmt.Errorf("nanotron cannot express this model: its layers are attention and then one MLP or MoE, but layer %d has %q", i, kinds)
		}
	}
	return nil
}

// nearestConfig takes each setting from the first layer that has it. Intermediate stays 0 if no
// layer has a width for it.
func nearestConfig(spec *model.Spec) *modelConfig {
	a := spec.Layers[0].Attention
	c := &modelConfig{
		Hidden: spec.Hidden, Layers: len(spec.Layers), Heads: a.Heads, KVHeads: a.KVHeads,
		MaxPositions: spec.MaxPositions, Vocab: spec.Vocab, NormEps: float(spec.NormEps), Activation: "silu", Tied: spec.Tied,
	}
	qwen := qwenConfig{Is: true, Bias: a.QKVBias, Theta: float(cmp.Or(a.Rope.Theta, llamoeTheta)), Window: a.Window}
	if a.Rope.Scaling.Kind == "linear" {
		qwen.Interpolation = float(a.Rope.Scaling.Factor)
	}
	for i, layer := range spec.Layers {
		c.Intermediate = cmp.Or(c.Intermediate, layer.Dense)
		if layer.Attention.Rope.Dim == 0 && qwen.NoRopeEvery == 0 && c.Layers%(i+1) == 0 {
			qwen.NoRopeEvery = i + 1
		}
		switch moe := layer.MoE; {
		case moe.Experts == 0:
		case !moe.Activation.Gated():
			c.Intermediate, c.Llamoe = moe.Width, llamoeConfig{Is: true, Experts: moe.Experts, TopK: moe.Router.TopK}
			return c
		case qwen.MoE == nil:
			qwen.MoE = &moeConfig{Experts: moe.Experts, TopK: moe.Router.TopK, Width: moe.Width, Shared: moe.Shared > 0, SharedWidth: moe.Shared, Layers: []int{i}}
		default:
			qwen.MoE.Layers = append(qwen.MoE.Layers, i)
		}
	}
	c.Qwen = qwen
	return c
}

// sameParameters reports whether b has each parameter of a, in the same shape.
func sameParameters(a, b *model.Spec) bool {
	for p := range a.Params() {
		if !a.Shape(p).Equal(b.Shape(p)) {
			return false
		}
	}
	return true
}

// differences says in plain words what nanotron lacks: want is the model, and got what nanotron would compute.
func differences(want, got *model.Spec) (reasons []string) {
	if want.Tied != got.Tied {
		reasons = append(reasons, "it cannot tie the head to the embedding")
	}
	if len(want.MTP) > 0 {
		reasons = append(reasons, "it has no multi-token-prediction layers")
	}
	for i := range want.Layers {
		for _, reason := range layerDifferences(want.Layers[i], got.Layers[i]) {
			if !slices.Contains(reasons, reason) {
				reasons = append(reasons, reason)
			}
		}
	}
	if len(reasons) == 0 && len(lostSettings(want, got)) > 0 {
		reasons = append(reasons, "its layers cannot have these settings, or differ from each other in this way")
	}
	return reasons
}

// lostSettings names every field of want that got lacks. Whether the vocabulary is padded is no setting.
func lostSettings(want, got *model.Spec) []string {
	got = got.Clone()
	got.VocabPadded = want.VocabPadded
	return want.Differences(got)
}

func layerDifferences(want, got model.Layer) (reasons []string) {
	a, b, m, n := want.Attention, got.Attention, want.MoE, got.MoE
	for _, test := range []struct {
		differs bool
		reason  string
	}{
		{m.Router.Renormalise, "it does not renormalise the top-k routing weights"},
		{m.Router.Sigmoid || m.Router.LogitBias || m.Router.SelectionBias || m.Router.Groups > 0, "its router is a plain softmax, with no bias and no groups"},
		{m.Router.Scale != n.Router.Scale && m.Experts > 0 || m.Router.ScaleInput, "it weights each expert's output by its score alone"},
		{m.ZeroExperts > 0, "it has no zero experts"},
		{m.Bias || m.Activation.Limit != 0, "its experts have no biases and no clamp"},
		{m.Shared != n.Shared || m.SharedScale != n.SharedScale, "only its Qwen2-MoE has a shared expert, always behind a sigmoid gate"},
		{want.Dense != got.Dense, "it cannot have this pattern of dense MLPs"},
		{a.Bidirectional, "its attention is always causal"},
		{a.HeadDim != b.HeadDim, "its heads are always hidden_size / num_attention_heads wide"},
		{a.QKNorm != "" || a.ClipQKV != 0, "it neither norms nor clamps queries and keys"},
		{a.OutBias || a.Sinks || a.QKVBias != b.QKVBias, "it lacks these attention biases or sinks"},
		{a.Window != b.Window || a.Chunk > 0, "it cannot have this pattern of attention windows"},
		{a.Rope.Scaling != b.Rope.Scaling, fmt.Sprintf("it would ignore the RoPE scaling (%s)", a.Rope.Scaling.Kind)},
		{a.Rope.Theta != b.Rope.Theta && a.Rope.Dim > 0 && b.Rope.Dim > 0, fmt.Sprintf("its RoPE base would be %v, not %v", b.Rope.Theta, a.Rope.Theta)},
		{a.Rope.Dim > 0 && a.Rope.Dim < a.HeadDim, "it rotates whole heads"},
		{(a.Rope.Dim == 0) != (b.Rope.Dim == 0), "it cannot have this pattern of layers without RoPE"},
	} {
		if test.differs {
			reasons = append(reasons, test.reason)
		}
	}
	return reasons
}
