package megatron

import (
	"cmp"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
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

// listUnknown names what the args do not say and the model is likely to have, and leaves placeholders.
func (r *reading) listUnknown() {
	spec, arch := r.spec, r.arch()
	unknown := func(missing bool, keys ...string) {
		if missing {
			r.unknown = append(r.unknown, keys...)
		}
	}
	rope := arch.Attention.Rope
	unknown(rope.Dim > 0 && rope.Theta == 0, keyTheta)
	// Models with sinks are published with YaRN, which scripts set in code, not in args.
	unknown(rope.Scaling.Kind == "" && (arch.Attention.Sinks || r.Framework.OnlyYarn && !r.Knows(blocks.ScalingTypeKey)), keyScaling)
	unknown(spec.MaxPositions == 0, keyPositions)
	unknown(spec.NormEps == 0, keyEps)
	unknown(arch.MoE.Router.ScaleInput, keyChunk, keyTemperature)

	spec.MaxPositions, spec.NormEps = cmp.Or(spec.MaxPositions, 4096), cmp.Or(spec.NormEps, 1e-5)
	for _, layer := range blocks.AllLayers(spec) {
		if rope := &layer.Attention.Rope; rope.Dim > 0 {
			rope.Theta = cmp.Or(rope.Theta, 10000)
		}
	}
}

// complete takes from the config what args cannot record.
func (r *reading) complete(config *model.Spec) {
	spec, have, want := r.spec, r.arch(), blocks.Summarise(config, r.Framework)
	for _, size := range []struct {
		key        string
		have, want int
	}{
		{"hidden_size", spec.Hidden, config.Hidden},
		{"num_attention_heads", have.Attention.Heads, want.Attention.Heads},
		{"kv_lora_rank", have.Attention.Latent.KVRank, want.Attention.Latent.KVRank},
		{"head_dim", have.Attention.HeadDim, want.Attention.HeadDim},
	} {
		if size.have != size.want && have.Attention.Heads > 0 {
			r.Failf("%s is %d, but %d in the config; give this model's own config with --config", size.key, size.have, size.want)
		}
	}
	spec.NormEps = cmp.Or(spec.NormEps, config.NormEps)
	// The args hold the length of a training run, which says little of what the model can do.
	if spec.MaxPositions > config.MaxPositions {
		r.Warnf("the checkpoint was run with %s %d; keeping the config's %d", keyPositions, spec.MaxPositions, config.MaxPositions)
	}
	spec.MaxPositions = config.MaxPositions
	r.Complete(spec, want)
}
