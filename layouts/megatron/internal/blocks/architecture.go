package blocks

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/model"
)

func init() {
	args.Map(`num_layers hidden_size max_position_embeddings norm_epsilon layernorm_epsilon untie_embeddings_and_output_weights
		mtp_num_layers ffn_hidden_size add_bias_linear layernorm_zero_centered_gamma apply_layernorm_1p ` + variantKey)
}

// Architecture is a Spec as Megatron sees one: a single attention, dense width and MoE block, and
// patterns that say which layer has what.
type Architecture struct {
	*model.Spec
	Framework *Framework
	Attention model.Attention
	Dense     int
	MoE       model.MoE

	// ChunkLayers, if set, counts the layers of each pipeline chunk, which the pattern of a hybrid model spells out.
	ChunkLayers []int

	// kinds lists the registered kinds of its blocks as they first appear, and first has the layer in which each does.
	kinds []*kind
	first map[model.BlockKind]*model.Layer
}

// AllLayers returns the layers, and then the MTP layers.
func AllLayers(spec *model.Spec) []*model.Layer {
	layers := make([]*model.Layer, len(spec.Layers)+len(spec.MTP))
	for i := range layers {
		layers[i] = spec.Layer(i)
	}
	return layers
}

// Summarise takes each setting from the first layer that has it.
func Summarise(spec *model.Spec, framework *Framework) *Architecture {
	arch := &Architecture{Spec: spec, Framework: framework, first: map[model.BlockKind]*model.Layer{}}
	a := &arch.Attention
	for _, layer := range AllLayers(spec) {
		*a = cmp.Or(*a, layer.Attention)
		a.Rope, a.QKNorm = cmp.Or(a.Rope, layer.Attention.Rope), cmp.Or(a.QKNorm, layer.Attention.QKNorm)
		a.Window, a.Chunk = cmp.Or(a.Window, layer.Attention.Window), cmp.Or(a.Chunk, layer.Attention.Chunk)
		a.Temperature = cmp.Or(a.Temperature, layer.Attention.Temperature)
		arch.Dense, arch.MoE = cmp.Or(arch.Dense, layer.Dense), cmp.Or(arch.MoE, layer.MoE)
		for _, b := range layer.Blocks() {
			if arch.first[b.Kind] == nil && kinds[b.Kind] != nil {
				arch.kinds, arch.first[b.Kind] = append(arch.kinds, kinds[b.Kind]), layer
			}
		}
	}
	return arch
}

// marks returns a 1 for each layer that passes a test, and a 0 for the others.
func (arch *Architecture) marks(test func(*model.Layer) bool) []int {
	marks := make([]int, len(arch.Layers))
	for i := range marks {
		if test(&arch.Layers[i]) {
			marks[i] = 1
		}
	}
	return marks
}

// Spec returns the architecture that Megatron builds from the args, less its vocabulary.
func (a *Reader) Spec() *model.Spec {
	double := a.Shape(".self_attention_1.linear_proj.weight") != nil
	spec := &model.Spec{
		Hidden:       a.Need("hidden_size", args.MaxSize),
		Tied:         !a.On("untie_embeddings_and_output_weights"),
		NormEps:      a.Number("layernorm_epsilon", a.Number("norm_epsilon", 0)),
		MaxPositions: a.Size("max_position_embeddings", 0, args.MaxLength),
		Layers:       slices.Repeat([]model.Layer{{Double: double}}, a.Need("num_layers", args.MaxLayers)),
	}
	spec.ZeroCentredNorms = a.On("layernorm_zero_centered_gamma") || a.On("apply_layernorm_1p")
	a.refuseUnknownVariant()
	if a.pattern() != "" {
		a.readHybrid(spec)
		return spec
	}
	if a.On("is_hybrid_model") {
		a.Failf("is_hybrid_model is set, but no %s says which layer is of which kind", patternKey)
	}
	for _, usual := range []bool{false, true} {
		for _, name := range slices.Sorted(maps.Keys(kinds)) {
			if kinds[name].usual == usual {
				kinds[name].read(a, spec)
			}
		}
	}
	a.readGemmaLayers(spec)
	a.SetMTP(spec, a.Size("mtp_num_layers", 0, args.MaxLayers))
	return spec
}

// SetMTP gives a Spec that many MTP layers. Megatron builds each like the last layer.
func (a *Reader) SetMTP(spec *model.Spec, count int) {
	if IsHybrid(spec) && len(spec.MTP) > 0 { // its pattern has spelled one
		spec.MTP = slices.Repeat(spec.MTP[:1], count)
		return
	}
	spec.MTP = slices.Repeat(spec.Layers[len(spec.Layers)-1:], count)
	for n := range spec.MTP {
		// It numbers them from 1 again, and so looks up their window and RoPE among the first layers'.
		if own := &spec.MTP[n].Attention; own.Heads > 0 && n < len(spec.Layers) && spec.Layers[n].Attention.Heads > 0 && !own.IsHybrid() && !own.IsCompressed() {
			like := spec.Layers[n].Attention
			own.Window, own.Rope, own.QKNorm = like.Window, like.Rope, like.QKNorm
		}
		for _, b := range spec.MTP[n].Blocks() {
			if k := kinds[b.Kind]; k != nil && k.readMTP != nil {
				k.readMTP(a, &spec.MTP[n], len(spec.Layers)+n)
			}
		}
	}
	a.readExaone(spec)
}

// Complete takes from the config's architecture what args cannot record of the blocks.
func (a *Reader) Complete(spec *model.Spec, config *Architecture) {
	for i, layer := range AllLayers(spec) {
		a.completeErnie(layer, config)
		for _, b := range layer.Blocks() {
			if k := kinds[b.Kind]; k != nil && k.complete != nil {
				k.complete(a, layer, i, config)
			}
		}
	}
}

// Describe is the inverse of Reader.Spec. A size of zero is one that is not known, and is left unset.
func (arch *Architecture) Describe(s *args.Settings) {
	if IsHybrid(arch.Spec) {
		s.Record("num_layers", len(arch.Layers))
		arch.describeHybrid(s)
	} else {
		s.Add("num_layers", len(arch.Layers))
	}
	s.Add("hidden_size", arch.Hidden)
	s.Add("ffn_hidden_size", cmp.Or(arch.Dense, arch.MoE.Width, arch.Hidden))
	s.Add("max_position_embeddings", args.If(arch.MaxPositions > 0, arch.MaxPositions))
	s.Add("normalization", "RMSNorm")
	s.Add("norm_epsilon", args.If(arch.NormEps > 0, arch.NormEps))
	s.Record("layernorm_epsilon", s.Values["norm_epsilon"]) // its name in newer releases
	s.Add("apply_layernorm_1p", arch.ZeroCentredNorms)
	s.Record("layernorm_zero_centered_gamma", arch.ZeroCentredNorms) // likewise
	s.Add("untie_embeddings_and_output_weights", !arch.Tied)
	s.Record("add_bias_linear", arch.MoE.Bias)
	s.Flag("--disable-bias-linear", !arch.MoE.Bias)
	s.Add("mtp_num_layers", args.If(len(arch.MTP) > 0, len(arch.MTP)))
	for _, k := range arch.kinds {
		k.describe(arch, s)
	}
	arch.describeProvider(s)
	arch.describeExaone(s)
}

// Check refuses a model that neither GPTModel nor HybridModel can be.
func (arch *Architecture) Check() error {
	for i, layer := range AllLayers(arch.Spec) {
		for _, b := range layer.Blocks() {
			switch k := kinds[b.Kind]; {
			case k == nil:
				return fmt.Errorf("layer %d has a block of kind %q, for which moeckpt knows no place in %s", i, b.Kind, arch.Framework.Name)
			case arch.checkLayer(i) != nil:
				return arch.checkLayer(i)
			case k.alike == nil && layer.Settings(b) != arch.first[b.Kind].Settings(b), k.alike != nil && !k.alike(arch, layer):
				return fmt.Errorf("the %s block of layer %d is built unlike the others", b.Kind, i)
			}
		}
	}
	// One arg, add_bias_linear, serves every block.
	a, m := &arch.Attention, &arch.MoE
	some, all := a.OutBias || m.Bias || m.Router.LogitBias, a.QKVBias && a.OutBias && m.Bias && m.Router.LogitBias
	if some && !all {
		return errSomeBiases
	}
	for _, k := range arch.kinds {
		if k.check != nil {
			if err := k.check(arch); err != nil {
				return err
			}
		}
	}
	return nil
}

// SharesFinalNorm reports whether an MTP layer lacks the last norm that each has in Megatron.
func (arch *Architecture) SharesFinalNorm() bool {
	return slices.ContainsFunc(arch.MTP, func(l model.Layer) bool { return l.SharesFinalNorm })
}

var errSomeBiases = errors.New("it has biases on some linear layers only, and those can be on all of them or on grouped-query QKV alone")

// Gaps says how the framework computes another function than the model, and which fields of the Spec args lose by that.
func (arch *Architecture) Gaps() (texts, fields []string) {
	for _, k := range arch.kinds {
		if k.gaps == nil {
			continue
		}
		for _, gap := range k.gaps(arch) {
			if gap.applies {
				texts, fields = append(texts, gap.text), append(fields, gap.field)
			}
		}
	}
	return texts, fields
}

// TPFault names the first thing that tp tensor ranks cannot share, if there is one.
func (arch *Architecture) TPFault(d Dialect, tp int) string {
	var splits []split
	for _, k := range arch.kinds {
		if k.splits != nil {
			splits = append(splits, k.splits(arch, d, tp)...)
		}
	}
	for _, s := range append(splits, split{min(len(arch.MTP), 1) * arch.Hidden, "rows of eh_proj"}) {
		if tp < 1 || s.count%tp != 0 {
			return fmt.Sprint(s.count, " ", s.what)
		}
	}
	return ""
}
