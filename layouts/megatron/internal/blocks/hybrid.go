package blocks

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/model"
)

// This file has Megatron's HybridModel, in which each layer is one block. A pattern such as "MEM|*E/*E" has a letter
// for each layer, a bar between pipeline chunks, and the layers of each MTP layer after a slash.

func init() {
	args.Map("is_hybrid_model hybrid_override_pattern mtp_hybrid_override_pattern " + patternKey)
}

const (
	patternKey           = "hybrid_layer_pattern"
	specModule, specName = "megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"
)

// letters has the letter of each of hybridKinds.
const letters = "M*-E"

var hybridKinds = []model.BlockKind{model.MambaBlock, model.AttentionBlock, model.MLPBlock, model.MoEBlock}

// IsHybrid reports whether a model needs HybridModel.
func IsHybrid(spec *model.Spec) bool { return len(spec.Layers[0].Blocks()) == 1 }

// pattern returns "" for a GPTModel.
func (a *Reader) pattern() string { return a.Text(patternKey, a.Text("hybrid_override_pattern", "")) }

// readHybrid gives a Spec the layers that the pattern spells.
func (a *Reader) readHybrid(spec *model.Spec) {
	depths := strings.Split(a.pattern(), "/")
	main, mtp := strings.ReplaceAll(depths[0], "|", ""), depths[1:]
	if older := a.Text("mtp_hybrid_override_pattern", ""); older != "" && len(mtp) == 0 {
		mtp = slices.Repeat([]string{older}, a.Size("mtp_num_layers", 0, args.MaxLayers))
	}
	isLayer := func(pattern string) bool { return pattern == "*E" || pattern == "*-" }
	if len(main) != len(spec.Layers) || len(mtp) > args.MaxLayers || strings.Trim(main, letters) != "" ||
		slices.ContainsFunc(mtp, func(pattern string) bool { return pattern != mtp[0] || !isLayer(pattern) }) {
		a.Failf("the layer pattern is %s; want one of M * - E for each of %d layers, and /*E or /*- for each MTP layer", args.Show(a.pattern()), len(spec.Layers))
		return
	}
	// built returns the layers as they would be if each had these blocks.
	built := func(blocks string) []model.Layer {
		alike := &model.Spec{Hidden: spec.Hidden, Layers: make([]model.Layer, len(main))}
		for _, letter := range blocks {
			kinds[hybridKinds[strings.IndexRune(letters, letter)]].read(a, alike)
		}
		return alike.Layers
	}
	for i := range spec.Layers {
		if spec.Layers[i] = built(main[i : i+1])[i]; len(spec.Layers[i].Blocks()) != 1 {
			a.Failf("the layer pattern has %c for layer %d, but the other args describe no such block that moeckpt can convert", main[i], i)
		}
	}
	for _, blocks := range mtp {
		spec.MTP = append(spec.MTP, built(blocks)[len(main)-1])
	}
}

func lettersOf(layers []model.Layer) (pattern string) {
	for i := range layers {
		for _, b := range layers[i].Blocks() {
			pattern += string(letters[slices.Index(hybridKinds, b.Kind)])
		}
	}
	return pattern
}

func (arch *Architecture) describeHybrid(s *args.Settings) {
	chunks, rest := []string{}, arch.Layers
	for _, count := range arch.ChunkLayers[:max(len(arch.ChunkLayers)-1, 0)] {
		chunks, rest = append(chunks, lettersOf(rest[:count])), rest[count:]
	}
	pattern := strings.Join(append(chunks, lettersOf(rest)), "|")
	for i := range arch.MTP {
		pattern += "/" + lettersOf(arch.MTP[i:i+1])
	}
	s.Record(patternKey, pattern)
	s.Flags = append(s.Flags, args.FlagName(patternKey)+"='"+pattern+"'", "--spec "+specModule+" "+specName) // the pattern may begin with a dash
	s.Record("swiglu", false)                                                                                // until an MLP says otherwise
	s.Record("spec", &pickle.List{Items: []any{specModule, specName}})
	s.Record("hybrid_override_pattern", nil)
	s.Record("mtp_hybrid_override_pattern", nil)
}

// checkLayer refuses a layer that has the wrong blocks for the model's class.
func (arch *Architecture) checkLayer(i int) error {
	all, hybrid := arch.Layer(i).Blocks(), IsHybrid(arch.Spec)
	switch {
	case len(all) == 1 && (!hybrid || i >= len(arch.Layers)):
		return fmt.Errorf("layer %d has only its %s block, and each layer of GPTModel, like each MTP layer, has a mixer and a feed-forward part", i, all[0].Kind)
	case len(all) > 1 && hybrid && i < len(arch.Layers):
		return fmt.Errorf("layer 0 has one block and layer %d has %d, but each layer of HybridModel has one", i, len(all))
	case hybrid && slices.ContainsFunc(all, func(b model.Block) bool { return !slices.Contains(hybridKinds, b.Kind) }):
		return fmt.Errorf("layer %d has only its %s block, for which moeckpt knows no place in HybridModel", i, all[0].Kind)
	}
	return nil
}

// hybridMTP places the blocks of an MTP layer, each as a layer of its own.
func (p *placer) hybridMTP(prefix string, number int) {
	for j, b := range p.Spec.Layer(number).Blocks() {
		p.prefix = fmt.Sprintf("%s%s.layers.%d.", prefix, MTPModelLayer, j)
		p.block(number, b)
	}
}
