package verify

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/model"
)

const contextLength = "max_position_embeddings"

// settingsOutsideMoE are the keys of Model.Unknown that an MoE block does not depend on.
var settingsOutsideMoE = []string{
	contextLength, "rms_norm_eps", "rope_theta", "rope_scaling", "rope_parameters", "rope_interleave", "partial_rotary_factor",
	"sliding_window", "use_sliding_window", "layer_types", "attention_chunk_size", "no_rope_layers", "use_qk_norm", "clip_qkv",
	"attn_temperature_tuning", "attn_scale", "floor_scale",
}

// alignModels sets want and got.
func (r *run) alignModels() (err error) {
	if r.b == nil {
		return nil
	}
	if r.want, err = cmp.Or(r.a.Edited, r.a.Model).Dequantised(); err != nil {
		return fmt.Errorf("%s: %w", r.a.Name, err)
	}
	if r.got, err = r.b.Model.Dequantised(); err != nil {
		return fmt.Errorf("%s: %w", r.b.Name, err)
	}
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

// settingDifferences lists the settings in which the two models differ, of the MoE blocks alone or of all.
// What the tensors show anyway, or what does not change the function, is left out.
func (r *run) settingDifferences(moeOnly bool) []string {
	if r.b == nil || r.want.Spec == nil {
		return nil
	}
	masked := func(m *model.Model) *model.Spec {
		spec := m.Spec.Clone()
		spec.Vocab, spec.VocabPadded, spec.Tied, spec.MaxPositions, spec.MTP = 0, false, false, 0, nil
		if moeOnly {
			spec.NormEps = 0
			for i := range spec.Layers {
				spec.Layers[i].Attention = model.Attention{}
			}
		}
		return spec
	}
	return masked(r.got).Differences(masked(r.want))
}

// checkSettings fails a forward check on a setting of the blocks that it ran, since a short input
// need not show a window or a stretched RoPE. Other differences draw a warning.
func (r *run) checkSettings() {
	if r.b == nil || r.want.Spec == nil || !known(settingsOutsideMoE, r.want, r.got) {
		return
	}
	ofMoE := r.settingDifferences(true)
	for _, difference := range r.settingDifferences(!known([]string{contextLength}, r.want, r.got)) {
		finding := Finding{Block: "config", Message: "in " + r.b.Name + ", " + difference, Cause: causeConfig}
		switch {
		case r.runs(CheckMoE) && slices.Contains(ofMoE, difference):
			finding.Check = CheckMoE
		case r.runs(CheckLogits):
			finding.Check = CheckLogits
		}
		if finding.Check == "" || r.AllowRerouting && slices.Contains(ofMoE, difference) {
			r.report.warnf("%s: %s", causeConfig, finding.Message)
		} else {
			r.report.add(finding)
		}
	}
	want, got := r.want.Spec.MaxPositions, r.got.Spec.MaxPositions
	if want != got && known(nil, r.want, r.got) {
		r.report.warnf("the context length is %d in %s and %d in %s", want, r.a.Name, got, r.b.Name)
	}
}

// known reports whether the models record all their settings, other than those listed.
func known(except []string, models ...*model.Model) bool {
	return !slices.ContainsFunc(models, func(m *model.Model) bool { return m.Require(except...) != nil })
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
