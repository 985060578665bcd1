package verify

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/model"
)

const contextLength = "max_position_embeddings"

// settingsOutsideMoE has the keys of Model.Unknown that an MoE block does not depend on. Each clears the
// placeholder that stands for it.
var settingsOutsideMoE = map[string]func(*model.Spec, *model.Attention){
	contextLength:             func(s *model.Spec, _ *model.Attention) { s.MaxPositions = 0 },
	"rms_norm_eps":            func(s *model.Spec, a *model.Attention) { s.NormEps, a.Latent.NormEps = 0, 0 },
	"rope_theta":              func(_ *model.Spec, a *model.Attention) { a.Rope.Theta = 0 },
	"rope_scaling":            func(_ *model.Spec, a *model.Attention) { a.Rope.Scaling = model.RopeScaling{} },
	"attention_chunk_size":    func(_ *model.Spec, a *model.Attention) { a.Chunk = 0 },
	"attn_temperature_tuning": func(_ *model.Spec, a *model.Attention) { a.Temperature = model.Temperature{} },
}

func init() {
	for key := range strings.FieldsSeq(`rope_parameters rope_interleave partial_rotary_factor sliding_window use_sliding_window
		layer_types no_rope_layers use_qk_norm clip_qkv attn_scale floor_scale`) {
		settingsOutsideMoE[key] = clearAttention
	}
}

func clearAttention(_ *model.Spec, a *model.Attention) { *a = model.Attention{} }

// alignModels sets want and got.
func (r *run) alignModels(ctx context.Context) (err error) {
	if r.b == nil {
		return nil
	}
	if r.want, err = r.logical(ctx, r.a.Name, cmp.Or(r.a.Edited, r.a.Model)); err != nil {
		return fmt.Errorf("%s: %w", r.a.Name, err)
	}
	if r.got, err = r.logical(ctx, r.b.Name, r.b.Model); err != nil {
		return fmt.Errorf("%s: %w", r.b.Name, err)
	}
	r.want, r.got = r.want.WithCopiesLike(r.got), r.got.WithCopiesLike(r.want)
	switch {
	case r.want.Spec == nil && r.got.Spec != nil:
		r.got, err = r.got.Flatten()
	case r.want.Spec != nil && r.got.Spec == nil:
		r.want, err = r.want.Flatten()
	case r.runsForward():
		// Only a forward check can tell that the edit kept the function, so a plain diff shows it.
		r.want, r.got = r.withZeroExpertsOf(r.want, r.got), r.withZeroExpertsOf(r.got, r.want)
	}
	return err
}

// logical returns a model dequantised, with a place of its own for each tied head or MTP copy that differs.
func (r *run) logical(ctx context.Context, name string, m *model.Model) (*model.Model, error) {
	m, warnings, err := m.ProveCopies(ctx, r.Jobs)
	if err != nil {
		return nil, err
	}
	for _, warning := range warnings {
		r.report.warnf("%s: %s", name, warning)
	}
	return m.Dequantised()
}

// withZeroExpertsOf returns m with as many zero experts as other has, if there is an exact way to add them.
func (r *run) withZeroExpertsOf(m, other *model.Model) *model.Model {
	missing := zeroExperts(other.Spec) - zeroExperts(m.Spec)
	if missing <= 0 {
		return m
	}
	enlarged, change, err := m.AddZeroExperts(missing, model.ZeroOptions{})
	if err != nil {
		r.report.warnf("the checkpoints differ by %s, which cannot be an exact insertion: %v", count(missing, "zero expert"), err)
		return m
	}
	for _, param := range change.Params {
		r.report.Edited = append(r.report.Edited, param.String())
	}
	return enlarged
}

func zeroExperts(spec *model.Spec) (most int) {
	for _, layer := range spec.Layers {
		most = max(most, layer.MoE.ZeroExperts)
	}
	return most
}

// specDifferences lists the settings in which two architectures differ, apart from those that the keys
// name, those that the tensors show anyway, and those that do not change the function.
func specDifferences(got, want *model.Spec, except []string) []string {
	masked := func(spec *model.Spec) *model.Spec {
		spec = spec.Clone()
		spec.Vocab, spec.VocabPadded, spec.Tied, spec.MaxPositions, spec.MTP = 0, false, false, 0, nil
		for i := range spec.Layers {
			for _, key := range except {
				settingsOutsideMoE[key](spec, &spec.Layers[i].Attention)
			}
		}
		return spec
	}
	return masked(got).Differences(masked(want))
}

// specOf returns a model's architecture, which a state dict has only through its config, or nil.
func specOf(m *model.Model) *model.Spec {
	if m.Spec != nil || m.Config == nil {
		return m.Spec
	}
	spec, _ := m.Config.Spec() // Without one, the configs are compared key by key.
	return spec
}

// checkSettings fails on settings that differ, whether or not a forward pass ran: a short input need not
// show a window or a stretched RoPE.
func (r *run) checkSettings() {
	if r.b == nil {
		return
	}
	want, got := specOf(r.want), specOf(r.got)
	if want == nil || got == nil {
		r.checkConfigKeys("")
		return
	}
	unknown, outside := slices.Concat(r.want.Unknown, r.got.Unknown), slices.Collect(maps.Keys(settingsOutsideMoE))
	if slices.ContainsFunc(unknown, func(key string) bool { return settingsOutsideMoE[key] == nil }) {
		return // Any setting may be a placeholder, and both forward checks say so.
	}
	differences, ofMoE := specDifferences(got, want, unknown), specDifferences(got, want, outside)
	for _, difference := range differences {
		r.settingDiffers(difference, slices.Contains(ofMoE, difference))
	}
	// A Spec does not hold all that decides the kinds of RoPE that we cannot run.
	if len(differences)+len(unknown) == 0 && checkRopes(want) != nil {
		r.checkConfigKeys("rope_", contextLength)
	} else if want.MaxPositions != got.MaxPositions && !slices.Contains(unknown, contextLength) {
		r.report.warnf("the context length is %d in %s and %d in %s", want.MaxPositions, r.a.Name, got.MaxPositions, r.b.Name)
	}
}

// checkConfigKeys compares the keys of the two configs that begin in one of these ways.
func (r *run) checkConfigKeys(prefixes ...string) {
	want, got := r.want.Config, r.got.Config
	if want == nil || got == nil {
		return
	}
	if want.Family() != got.Family() && want.Family() != "" && got.Family() != "" {
		r.settingDiffers(fmt.Sprintf("model_type is %q, not %q", got.Family(), want.Family()), false)
		return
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
			r.settingDiffers(difference, false)
		default:
			// Releases of transformers differ in which defaults they save, and we do not know this family's.
			doubts = append(doubts, difference)
		}
	}
	if len(doubts) > 0 {
		r.report.warnf("only one config states these settings, which matters unless they are defaults: in %s, %s", r.b.Name, strings.Join(doubts, "; "))
	}
}

// settingDiffers fails the check that depends on a setting. It only warns if no such check was asked for.
func (r *run) settingDiffers(difference string, ofMoE bool) {
	finding := Finding{Check: checkConfig, Block: "config", Message: "in " + r.b.Name + ", " + difference, Cause: causeConfig}
	switch {
	case ofMoE && r.AllowRerouting, !r.asked(CheckLogits) && (!ofMoE || !r.asked(CheckMoE)):
		r.report.warnf("%s: %s", causeConfig, finding.Message)
		return
	case ofMoE && r.runs(CheckMoE):
		finding.Check = CheckMoE
	case r.runs(CheckLogits):
		finding.Check = CheckLogits
	case !r.runs(checkConfig):
		r.report.Checks = append(r.report.Checks, CheckResult{Check: checkConfig, Summary: "the settings differ"})
	}
	r.report.add(finding)
}

// sameBlocks reports whether two architectures can be run side by side, block against block.
func sameBlocks(a, b *model.Spec) bool {
	return a.Hidden == b.Hidden && slices.EqualFunc(a.Layers, b.Layers, func(x, y model.Layer) bool {
		return x.Double == y.Double && x.MoE.Experts == y.MoE.Experts && x.MoE.Router.TopK == y.MoE.Router.TopK
	})
}

// commonVocabulary returns the rows that two vocabularies share, and whether any others may be padding.
func commonVocabulary(a, b *model.Spec) (rows int, ok bool) {
	if a.Vocab < b.Vocab {
		a, b = b, a
	}
	return b.Vocab, a.Vocab == b.Vocab || a.VocabPadded
}
