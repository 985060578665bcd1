package megatron

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// The config keys of the settings that args may lack.
const (
	keyTheta       = "rope_theta"
	keyScaling     = "rope_scaling"
	keyPositions   = "max_position_embeddings"
	keyEps         = "rms_norm_eps"
	keyChunk       = "attention_chunk_size"
	keyTemperature = "attn_temperature_tuning"
)

// A reading is a model's architecture being pieced together from args, tensors and hints.
type reading struct {
	kind kind
	args *args
	spec *model.Spec
	// fromConfig says that the checkpoint records no architecture, so the config speaks for it.
	fromConfig bool
	unknown    []string
	warnings   []string
}

// readArchitecture takes all that it can from the checkpoint, and only the rest from the hints.
func readArchitecture(k kind, a *args, stored stateDicts, vocabRows int, hints layouts.Hints) (*reading, error) {
	r := &reading{kind: k, args: a}
	var err error
	hint := hints.Spec
	r.fromConfig = !a.knows("moe_router_topk") && !a.knows("swiglu") && !a.fromMindSpeedConverter()
	if r.fromConfig && hint != nil {
		hint = r.toStoredDepth(hint, stored)
	}
	if r.spec, err = r.recorded(stored.find, hint); err != nil {
		return nil, err
	}
	r.followTensors(stored)
	if experts := (len(r.spec.Layers) + len(r.spec.MTP)) * summarise(r.spec).moe.Experts; experts < 1 || experts > maxExperts {
		return nil, fmt.Errorf("%s: the layers have %d experts in all; want 1 to %d", a.file, experts, maxExperts)
	}
	if hints.Spec == nil {
		r.listUnknown()
	} else if err := r.complete(hints.Spec); err != nil {
		return nil, err
	}
	if r.settleVocabulary(vocabRows, hints); a.err != nil {
		return nil, a.err
	}
	if err := r.spec.Normalise(); err != nil {
		return nil, fmt.Errorf("%s: %w", a.file, err)
	}
	r.warnings = slices.Concat(r.warnings, a.keyWarnings(), summarise(r.spec).differences(k), r.ignoredFlags())
	return r, nil
}

func (r *reading) recorded(stored shapeFinder, hint *model.Spec) (*model.Spec, error) {
	a := r.args
	if a.refuseKeys(); a.err != nil {
		return nil, a.err
	}
	if a.fromMindSpeedConverter() {
		return a.converterSpec()
	}
	if r.fromConfig {
		// Megatron loads a checkpoint that has only a handful of args, or none.
		if hint == nil {
			return nil, fmt.Errorf("%s: the checkpoint does not record its architecture; give the model's Hugging Face config with --config", a.file)
		}
		var s settings
		summarise(hint).describe(&s, r.kind)
		a.values = merged(s.values, a.values)
	}
	spec := a.spec(stored)
	return spec, a.err
}

func (r *reading) warnf(format string, values ...any) {
	if warning := fmt.Sprintf(format, values...); !slices.Contains(r.warnings, warning) {
		r.warnings = append(r.warnings, warning)
	}
}

// listUnknown names what the args do not say and the model is likely to have, and leaves placeholders.
func (r *reading) listUnknown() {
	spec, arch := r.spec, summarise(r.spec)
	unknown := func(missing bool, keys ...string) {
		if missing {
			r.unknown = append(r.unknown, keys...)
		}
	}
	rope := arch.attention.Rope
	unknown(rope.Theta == 0, keyTheta)
	// Models with sinks are published with YaRN, which scripts set in code, not in args.
	unknown(rope.Scaling.Kind == "" && (arch.attention.Sinks || r.kind == kindMindSpeed && !r.args.knows(mindSpeedScalingKey)), keyScaling)
	unknown(spec.MaxPositions == 0, keyPositions)
	unknown(spec.NormEps == 0, keyEps)
	unknown(arch.moe.Router.ScaleInput, keyChunk, keyTemperature)

	spec.MaxPositions, spec.NormEps = cmp.Or(spec.MaxPositions, 4096), cmp.Or(spec.NormEps, 1e-5)
	for _, layer := range allLayers(spec) {
		if rope := &layer.Attention.Rope; rope.Dim > 0 {
			rope.Theta = cmp.Or(rope.Theta, 10000)
		}
	}
}

// complete takes from the hint what args cannot record.
func (r *reading) complete(hint *model.Spec) error {
	spec, have, want := r.spec, summarise(r.spec), summarise(hint)
	for _, size := range []struct {
		key        string
		have, want int
	}{
		{"hidden_size", spec.Hidden, hint.Hidden},
		{"num_attention_heads", have.attention.Heads, want.attention.Heads},
		{"kv_lora_rank", have.attention.Latent.KVRank, want.attention.Latent.KVRank},
		{"head_dim", have.attention.HeadDim, want.attention.HeadDim},
	} {
		if size.have != size.want {
			return fmt.Errorf("%s: %s is %d, but %d in the config; give this model's own config with --config", r.args.file, size.key, size.have, size.want)
		}
	}
	spec.NormEps = cmp.Or(spec.NormEps, hint.NormEps)
	// The args hold the length of a training run, which says little of what the model can do.
	if spec.MaxPositions > hint.MaxPositions {
		r.warnf("the checkpoint was run with %s %d; keeping the config's %d", keyPositions, spec.MaxPositions, hint.MaxPositions)
	}
	spec.MaxPositions = hint.MaxPositions
	for i, layer := range allLayers(spec) {
		r.completeAttention(&layer.Attention, similarAttention(hint, i, &layer.Attention))
		if m := &layer.MoE; m.Router.Sigmoid && want.moe.Router.Sigmoid {
			m.Router.Renormalise = want.moe.Router.Renormalise
		}
		if m := &layer.MoE; m.Activation.Kind == want.moe.Activation.Kind {
			m.Activation.Alpha = want.moe.Activation.Alpha
		}
	}
	return nil
}

// similarAttention returns that of the hint's layer i, or of another layer that also has or lacks RoPE.
func similarAttention(hint *model.Spec, i int, a *model.Attention) *model.Attention {
	layers := allLayers(hint)
	for _, layer := range slices.Concat(layers[i%len(layers):], layers) {
		if (layer.Attention.Rope.Dim > 0) == (a.Rope.Dim > 0) {
			return &layer.Attention
		}
	}
	return &model.Attention{}
}

func (r *reading) completeAttention(a, hint *model.Attention) {
	a.Chunk, a.Temperature, a.ClipQKV = hint.Chunk, hint.Temperature, hint.ClipQKV
	if !r.args.on("window_size") && !r.args.fromMindSpeedConverter() {
		a.Window = hint.Window
		if length, _ := r.args.values["seq_length"].(int); a.Window > 0 && length > a.Window {
			r.warnf("the checkpoint was run with no attention window on %d tokens; keeping the config's sliding_window of %d", length, a.Window)
		}
	}
	if a.Heads == 1 && a.QKNorm == model.QKNormPerHead && hint.QKNorm == model.QKNormAllHeads {
		a.QKNorm = hint.QKNorm
	}
	if a.IsLatent() && hint.IsLatent() {
		a.Latent.NormEps, a.Rope.Interleaved = hint.Latent.NormEps, hint.Rope.Interleaved
		a.Latent.Rescale = a.Latent.Rescale || r.kind != kindMindSpeed && hint.Latent.Rescale
	}
	if a.Rope.Dim == 0 {
		return
	}
	// Where the hint, said in flags, gives what is recorded, it is the fuller account.
	if a.Rope.Theta == math.Trunc(hint.Rope.Theta) {
		a.Rope.Theta = hint.Rope.Theta
	}
	a.Rope.Theta = cmp.Or(a.Rope.Theta, hint.Rope.Theta)
	scaling, said := a.Rope.Scaling, throughFlags(hint.Rope.Scaling, r.kind, a.IsLatent())
	switch {
	case scaling == said || scaling.Kind == "yarn" && hint.Rope.Scaling.Kind == "yarn" && scaling == yarnFrom(hint.Rope.Scaling).scaling():
		a.Rope.Scaling = hint.Rope.Scaling
	case !a.IsLatent() || r.args.text("rope_type", "") != "rope":
		a.Rope.Scaling = cmp.Or(scaling, hint.Rope.Scaling)
	}
}
