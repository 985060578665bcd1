package megatron

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A plan is everything decided about a checkpoint before its files are laid out.
type plan struct {
	model     *model.Model
	arch      *architecture
	dialect   dialect
	grid      grid
	vocabRows int
	fill      padding.Fill
	settings  settings
	// inherited are the source's args, where they apply.
	inherited map[string]any
	warnings  []string
	lossy     bool // allowed only by --allow-lossy
}

func newPlan(k kind, m *model.Model, target layouts.Target) (*plan, error) {
	if err := checkRequest(k, m, target); err != nil {
		return nil, err
	}
	p := &plan{model: m, arch: summarise(m.Spec)}
	if err := p.arch.check(k); err != nil {
		return nil, fmt.Errorf("%s cannot hold this model: %w", k, err)
	}
	source := nativeOf(target.Source)
	skippedBefore := source != nil && summarise(target.Source.Model.Spec).skipsShared()
	if p.lossy = p.arch.skipsShared() && !skippedBefore; p.lossy && !target.AllowLossy {
		return nil, errors.New(skipsSharedText + ", so the function would change; only a model without shared experts is exact, and --allow-lossy goes on")
	}

	kept := &native{dialect: defaultDialect(k)}
	var recorded map[string]any
	if source != nil {
		recorded = source.args.plain()
	}
	if source != nil && (source.dialect.kind == kindMindSpeed) == (k == kindMindSpeed) {
		p.inherited = recorded
		if target.Reshard && source.dialect.kind == k {
			kept = source
		}
	}
	var err error
	if p.dialect, err = kept.dialect.with(target.Dialect); err != nil {
		return nil, err
	}
	if err := p.dialect.check(p.arch); err != nil {
		return nil, err
	}
	if p.grid, err = chooseGrid(p.arch, p.dialect, target.Grid, kept.grid); err != nil {
		return nil, err
	}
	p.vocabRows = p.dialect.paddedVocab(m.Spec.Vocab, p.grid.tp)
	if ceilDiv(p.vocabRows, p.grid.tp)*(p.grid.tp-1) >= p.vocabRows {
		return nil, fmt.Errorf("--tp %d leaves a rank none of %d tokens; pad them with --vocab-multiple 1", p.grid.tp, p.vocabRows)
	}
	if p.fill, err = padding.Plan(m, p.vocabRows, target.Dialect.VocabPadding); err != nil {
		return nil, err
	}
	p.warnings = slices.Concat(p.arch.differences(k), p.caveats(), p.fill.Warnings)
	if from := target.Source; from != nil && from.Iteration > 0 {
		p.warnings = append(p.warnings, fmt.Sprintf("the source is at iteration %d, but the output holds weights only: "+
			"a run from it starts over, at iteration 0 and the first sample, with a new optimizer and learning-rate schedule", from.Iteration))
	}
	p.describe(target.Dialect.Impl != "" || target.Dialect.Experts != "")
	p.describeTraining(recorded)
	p.resetCounters()
	if err := p.readBack(); err != nil {
		return nil, fmt.Errorf("%s cannot hold this model: %w", k, err)
	}
	return p, nil
}

func checkRequest(k kind, m *model.Model, target layouts.Target) error {
	flags := []string{"tp", "pp", "vpp", "ep", "etp", "pp-layers", "experts", "impl", "vocab-multiple", "vocab-padding"}
	if k == kindMindSpeed {
		flags = append(flags, "tp-extend-ep")
	}
	if err := target.Allow(string(k), flags...); err != nil {
		return err
	}
	switch {
	case m.Spec == nil:
		return errors.New(string(k) + " needs a model of a known family, not a plain state dict")
	case target.Reshard || k == kindMindSpeed:
		return nil // the new args lack no more than the old ones did, or than the converter's do
	}
	// These may stay unknown, since a reader of the new args will miss them too.
	if summarise(m.Spec).attention.Sinks {
		return m.Require(keyPositions, keyScaling)
	}
	return m.Require(keyPositions, keyChunk, keyTemperature)
}

func nativeOf(source *layouts.Checkpoint) *native {
	if source == nil {
		return nil
	}
	found, _ := source.Native.(*native)
	return found
}

// caveats lists what stands between this dialect and a run.
func (p *plan) caveats() []string {
	d, a := p.dialect, &p.arch.attention
	return applying(
		caveat{d.kind == kindTorch && d.form == legacyGrouped, "Megatron dropped " + legacyGrouped + " experts by release 0.17; newer ones need --experts " + teGrouped},
		caveat{d.kind != kindMindSpeed && !d.te && a.IsLatent(), "Megatron cannot build latent attention in the local spec; it needs --impl te"},
		caveat{a.IsLatent() && a.Latent.QRank == 0, "with no query rank Megatron 0.20 adds a norm, linear_q_proj.layer_norm_weight, " +
			"that the model lacks; use a release that does not, such as 0.13"},
		caveat{p.vocabRows%p.grid.tp != 0, fmt.Sprintf("--tp %d does not divide %d tokens, so the last rank is short, as MindSpeed's converter leaves it; "+
			"to train, pad them with --vocab-multiple 1", p.grid.tp, p.vocabRows)},
		respelledYarn(a.Rope.Scaling),
		llama3Gap(a.Rope.Scaling, d.kind),
		caveat{p.arch.VocabPadded && p.vocabRows > p.arch.Vocab && len(p.fill.Values) == 0,
			"the source's padding rows cannot be told from its tokens, so the new ones are zeros, which raises the loss; with --config they repeat the source's"},
		caveat{len(p.model.Unknown) > 0, fmt.Sprintf("the source does not record %s, so %s leaves that out; --config supplies it",
			strings.Join(p.model.Unknown, ", "), flagsFile)},
	)
}

// describe fills in the settings. A torch_dist checkpoint loads on any grid and in either layer
// spec, so its flags name those only if the user did.
func (p *plan) describe(dialectNamed bool) {
	s, d, g := &p.settings, p.dialect, p.grid
	p.known().describe(s, d.kind)
	if d.kind == kindMindSpeed {
		p.describeMindSpeed()
	}
	if width, ok := p.inherited["ffn_hidden_size"]; ok && p.arch.dense == 0 {
		s.record("ffn_hidden_size", width)
	}
	s.record("vocab_size", ifSet(!p.arch.VocabPadded, p.arch.Vocab))
	s.flag("--vocab-size", p.arch.Vocab)
	s.add("padded_vocab_size", p.vocabRows)
	s.record("make_vocab_size_divisible_by", ifSet(d.vocabMultiple > 0, d.vocabMultiple))
	s.flag("--make-vocab-size-divisible-by", max(d.vocabMultiple, 1))

	add := pick(d.kind != kindDist || g.tp*g.pp*g.ep*g.etp > 1, s.add, s.record)
	add("tensor_model_parallel_size", g.tp)
	add("pipeline_model_parallel_size", g.pp)
	add("expert_model_parallel_size", g.ep)
	add("expert_tensor_parallel_size", g.etp)
	g.describe(s, d.kind, len(p.arch.MTP))

	add = pick(d.kind != kindDist || dialectNamed || !d.te, s.add, s.record)
	add("transformer_impl", pick(d.te, "transformer_engine", "local"))
	add("moe_grouped_gemm", d.form != sequential)
	add("moe_use_legacy_grouped_gemm", d.form == legacyGrouped && d.kind != kindMindSpeed)
	s.add("ckpt_format", pick(d.kind == kindDist, "torch_dist", "torch"))
	s.flag("--exit-on-missing-checkpoint", true)
	p.describeDerived()
}

// known returns the architecture without the placeholders of unknown settings.
func (p *plan) known() *architecture {
	spec, arch := *p.arch.Spec, *p.arch
	arch.Spec = &spec
	for _, key := range p.model.Unknown {
		switch key {
		case keyTheta:
			arch.attention.Rope.Theta = 0
		case keyPositions:
			spec.MaxPositions = 0
		case keyEps:
			spec.NormEps = 0
		}
	}
	return &arch
}

// describeDerived records what Megatron works out from its flags, and renews the source's copies.
func (p *plan) describeDerived() {
	dtype := p.dtype()
	p.settings.record("bf16", dtype == tensor.BF16)
	p.settings.record("fp16", dtype == tensor.F16)
	p.settings.record("params_dtype", pickle.Global{Module: "torch", Name: torchDType(dtype)})
	for key, value := range map[string]any{
		"transformer_pipeline_model_parallel_size": p.grid.pp,
		"tensor_parallel_num_weight_shards":        p.grid.tp,
		"expert_tensor_parallel_num_weight_shards": p.grid.etp,
		"use_dist_ckpt":                 p.dialect.kind == kindDist,
		"hetereogenous_dist_checkpoint": false,
		"moe_single_grouped_weight":     false,
		"moe_single_grouped_bias":       false,
		"mla_down_proj_fusion":          false,
		"mtp_standalone":                p.grid.afterMTP > 0,
	} {
		if _, ok := p.inherited[key]; ok {
			p.settings.record(key, value)
		}
	}
}

func (p *plan) dtype() tensor.DType {
	if embedding := p.model.Values[model.Param{Role: model.Embedding}.String()]; embedding != nil {
		return embedding.DType()
	}
	return tensor.BF16
}

func torchDType(dtype tensor.DType) string {
	switch dtype {
	case tensor.BF16:
		return "bfloat16"
	case tensor.F16:
		return "float16"
	}
	return "float32"
}

// site returns what all of the checkpoint's sites have in common.
func (p *plan) site() site {
	return site{spec: p.arch.Spec, dialect: p.dialect, vocabRows: p.vocabRows, fill: p.fill, dense: whole, experts: whole, width: whole}
}

// values returns all that the files draw on.
func (p *plan) values() shard.Values {
	values := maps.Clone(p.model.Values)
	maps.Copy(values, p.fill.Values)
	return values
}

// common returns the top-level dictionary, less the weights.
func (p *plan) common() *pickle.Dict {
	root := &pickle.Dict{}
	root.Add("args", p.settings.args(p.inherited))
	root.Add("checkpoint_version", checkpointVersion)
	root.Add("iteration", pick(p.dialect.kind == kindMindSpeed, 1, 0))
	return root
}
