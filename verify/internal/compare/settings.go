package compare

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
)

// ContextLength is the key of a setting that changes nothing in a short input.
const ContextLength = "max_position_embeddings"

// placeholders clears the setting that each key of Model.Unknown stands for. No MoE block depends on these.
var placeholders = map[string]func(*model.Spec, *model.Attention){
	ContextLength:             func(s *model.Spec, _ *model.Attention) { s.MaxPositions = 0 },
	"rms_norm_eps":            func(s *model.Spec, a *model.Attention) { s.NormEps, a.Latent.NormEps = 0, 0 },
	"rope_theta":              func(_ *model.Spec, a *model.Attention) { a.Rope.Theta = 0 },
	"rope_scaling":            func(_ *model.Spec, a *model.Attention) { a.Rope.Scaling = model.RopeScaling{} },
	"attention_chunk_size":    func(_ *model.Spec, a *model.Attention) { a.Chunk = 0 },
	"attn_temperature_tuning": func(_ *model.Spec, a *model.Attention) { a.Temperature = model.Temperature{} },
}

// otherAttentionKeys may be unknown too, and then the whole of the attention is.
var otherAttentionKeys = strings.Fields(`rope_parameters rope_interleave partial_rotary_factor sliding_window use_sliding_window
	layer_types no_rope_layers use_qk_norm clip_qkv attn_scale floor_scale`)

// KeysOutsideMoE lists the keys of Model.Unknown that an MoE block does not depend on.
func KeysOutsideMoE() []string {
	return slices.AppendSeq(slices.Clone(otherAttentionKeys), maps.Keys(placeholders))
}

// Difference is a setting in which B differs from A.
type Difference struct {
	Text  string
	OfMoE bool
}

// Settings compares the two architectures, or the two configs where a family is unknown. A Spec does not hold
// all that decides a kind of RoPE for which checkRopes fails, so then those keys of the configs count too.
func (m *Models) Settings(checkRopes func(*model.Spec) error) []Difference {
	want, got := specOf(m.want), specOf(m.got)
	if want == nil || got == nil {
		return m.configKeys("")
	}
	if m.want.Require(KeysOutsideMoE()...) != nil || m.got.Require(KeysOutsideMoE()...) != nil {
		return nil // Any setting may be a placeholder, and both forward checks say so.
	}
	unknown := slices.Concat(m.want.Unknown, m.got.Unknown)
	differences := recorded(got, unknown).Differences(recorded(want, unknown))
	if len(differences)+len(unknown) == 0 && checkRopes(want) != nil {
		return m.configKeys("rope_", ContextLength)
	}
	if want.MaxPositions != got.MaxPositions && !slices.Contains(unknown, ContextLength) {
		m.Log.Warnf("the context length is %d in %s and %d in %s", want.MaxPositions, m.A.Name, got.MaxPositions, m.B.Name)
	}
	ofMoE := feedForward(got).Differences(feedForward(want))
	return lists.Map(differences, func(_ int, text string) Difference { return Difference{text, slices.Contains(ofMoE, text)} })
}

// recorded clears the unknown settings, those that the tensors show anyway, and those that do not change the function.
func recorded(spec *model.Spec, unknown []string) *model.Spec {
	spec = spec.Clone()
	spec.Vocab, spec.VocabPadded, spec.Tied, spec.MaxPositions, spec.MTP = 0, false, false, 0, nil
	for i := range spec.Layers {
		for _, key := range unknown {
			if reset := placeholders[key]; reset != nil {
				reset(spec, &spec.Layers[i].Attention)
			} else {
				spec.Layers[i].Attention = model.Attention{}
			}
		}
	}
	return spec
}

// feedForward keeps only the settings that decide which MoE blocks there are, and what they compute.
func feedForward(spec *model.Spec) *model.Spec {
	return &model.Spec{Hidden: spec.Hidden, Layers: lists.Map(spec.Layers, func(_ int, l model.Layer) model.Layer {
		return model.Layer{Dense: l.Dense, MoE: l.MoE, Double: l.Double}
	})}
}

// specOf returns a model's architecture, which a state dict has only through its config, or nil.
func specOf(m *model.Model) *model.Spec {
	if m.Spec != nil || m.Config == nil {
		return m.Spec
	}
	spec, _ := m.Config.Spec() // Without one, the configs are compared key by key.
	return spec
}

// configKeys compares the keys of the two configs that begin in one of these ways.
func (m *Models) configKeys(prefixes ...string) (differences []Difference) {
	want, got := m.want.Config, m.got.Config
	if want == nil || got == nil {
		return nil
	}
	if want.Family() != got.Family() && want.Family() != "" && got.Family() != "" {
		return []Difference{{Text: fmt.Sprintf("model_type is %q, not %q", got.Family(), want.Family())}}
	}
	var doubts []string
	for _, difference := range got.Differences(want) {
		key, _, _ := strings.Cut(difference, " ")
		_, inWant := want.Get(key)
		_, inGot := got.Get(key)
		oneSided := strings.HasPrefix(difference, key+" is unset, ") || strings.HasSuffix(difference, ", not unset")
		switch {
		case !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(key, prefix) }):
		case !oneSided, inWant && inGot, strings.HasSuffix(key, "rope_type"), key == "is_causal" && strings.Contains(difference, "false"):
			differences = append(differences, Difference{Text: difference})
		default:
			// Releases of transformers differ in which defaults they save, and we do not know this family's.
			doubts = append(doubts, difference)
		}
	}
	if len(doubts) > 0 {
		m.Log.Warnf("only one config states these settings, which matters unless they are defaults: in %s, %s", m.B.Name, strings.Join(doubts, "; "))
	}
	return differences
}
