package blocks

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/model"
)

func init() {
	args.Map(`position_embedding_type use_rotary_position_embeddings rotary_base rotary_interleaved rope_type use_rope_scaling
		rotary_seq_len_interpolation_factor rotary_scaling_factor beta_fast beta_slow mscale mscale_all_dim original_max_position_embeddings
		yarn_beta_fast yarn_beta_slow yarn_original_max_position_embeddings yarn_correction_range_round_to_int
		rope_scaling_type rope_scaling_factor rope_scaling_mscale rope_scaling_mscale_all_dim rope_scaling_beta_fast rope_scaling_beta_slow
		rope_scaling_original_max_position_embeddings`)
}

// yarn is YaRN in Megatron's terms.
type yarn struct {
	factor, betaFast, betaSlow, mscale, mscaleAllDim float64
	positions                                        int
	truncate                                         bool
}

// The values that Megatron takes when it is given none.
var (
	defaultYarn   = yarn{factor: 1, betaFast: 32, betaSlow: 1, mscale: 1, positions: 4096, truncate: true}
	defaultLlama3 = model.RopeScaling{Kind: "llama3", Factor: 8, OriginalPositions: 8192, LowFreqFactor: 1, HighFreqFactor: 4}
)

// yarnKeys are the names of YaRN's settings, which differ with the framework and the attention.
type yarnKeys struct{ factor, betaFast, betaSlow, mscale, mscaleAllDim, positions string }

const (
	truncateKey = "yarn_correction_range_round_to_int"
	// ScalingTypeKey chooses the scaling in a Framework that has OnlyYarn.
	ScalingTypeKey = "rope_scaling_type"
)

var (
	groupedYarn = yarnKeys{"rotary_scaling_factor", "yarn_beta_fast", "yarn_beta_slow", "mscale", "mscale_all_dim", "yarn_original_max_position_embeddings"}
	// Only the factor and the scales of latentYarn have flags.
	latentYarn = yarnKeys{"rotary_scaling_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "original_max_position_embeddings"}
	typedYarn  = yarnKeys{
		"rope_scaling_factor", "beta_fast", "beta_slow", "rope_scaling_mscale", "rope_scaling_mscale_all_dim",
		"rope_scaling_original_max_position_embeddings",
	}
)

// gain is YaRN's attention temperature. Megatron multiplies rotated channels by gain(mscale) / gain(mscaleAllDim).
func (y yarn) gain(mscale float64) float64 { return 1 + 0.1*mscale*math.Log(y.factor) }

func yarnFrom(s model.RopeScaling) yarn {
	y := yarn{s.Factor, s.BetaFast, s.BetaSlow, s.Mscale, s.MscaleAllDim, s.OriginalPositions, s.Truncate}
	switch {
	case s.AttentionFactor == 0 && s.MscaleAllDim == 0 || s.Factor <= 1:
		y.mscale = 1
	case s.AttentionFactor != 0 || s.Mscale == 0:
		y.mscale = (cmp.Or(s.AttentionFactor, y.gain(1))*y.gain(y.mscaleAllDim) - 1) / (y.gain(1) - 1)
	}
	return y
}

func (y yarn) scaling() model.RopeScaling {
	if y.factor == 1 {
		return model.RopeScaling{}
	}
	s := model.RopeScaling{Kind: "yarn", Factor: y.factor, OriginalPositions: y.positions, BetaFast: y.betaFast, BetaSlow: y.betaSlow, Truncate: y.truncate}
	if y.mscale != 0 && y.mscaleAllDim != 0 {
		s.Mscale, s.MscaleAllDim = y.mscale, y.mscaleAllDim
	} else if y.mscale != 1 {
		s.MscaleAllDim, s.AttentionFactor = y.mscaleAllDim, y.gain(y.mscale)/y.gain(y.mscaleAllDim)
	}
	return s
}

func (a *Reader) rope(dim int) model.Rope {
	latent := a.On("multi_latent_attention")
	positions := a.Text("position_embedding_type", "rope")
	if positions != "rope" && positions != "yarn" && !latent && !a.On("use_rotary_position_embeddings") {
		a.Reject("position_embedding_type", "rope or yarn")
	}
	r := model.Rope{Dim: dim, Theta: a.Number("rotary_base", 0), Interleaved: latent || a.On("rotary_interleaved")}
	switch scalingType := a.Text(ScalingTypeKey, ""); {
	case scalingType == "yarn":
		r.Scaling = a.yarn(typedYarn).scaling()
	case scalingType != "":
		a.Reject(ScalingTypeKey, "yarn or None")
	case latent && a.Text("rope_type", "yarn") == "yarn":
		y := a.yarn(latentYarn)
		if !a.Knows("rope_type") { // release 0.13 has no separate original length
			y.positions = a.Size("max_position_embeddings", y.positions, args.MaxLength)
		}
		r.Scaling = y.scaling()
	case !latent && positions == "yarn":
		r.Scaling = a.yarn(groupedYarn).scaling()
	case !latent && a.On("use_rope_scaling"):
		r.Scaling = defaultLlama3
		r.Scaling.Factor = a.Number("rope_scaling_factor", defaultLlama3.Factor)
	case !latent && a.On("rotary_seq_len_interpolation_factor"):
		r.Scaling = model.RopeScaling{Kind: "linear", Factor: a.Number("rotary_seq_len_interpolation_factor", 1)}
	}
	return r
}

func (a *Reader) yarn(keys yarnKeys) yarn {
	d := defaultYarn
	if keys == typedYarn { // their names in older releases
		d.betaFast, d.betaSlow = a.Number("rope_scaling_beta_fast", d.betaFast), a.Number("rope_scaling_beta_slow", d.betaSlow)
	}
	return yarn{
		factor:   cmp.Or(a.Number(keys.factor, 0), d.factor),
		betaFast: a.Number(keys.betaFast, d.betaFast), betaSlow: a.Number(keys.betaSlow, d.betaSlow),
		mscale: a.Number(keys.mscale, d.mscale), mscaleAllDim: a.Number(keys.mscaleAllDim, d.mscaleAllDim),
		positions: a.Size(keys.positions, d.positions, args.MaxLength),
		truncate:  !a.Has(truncateKey) || a.On(truncateKey),
	}
}

// completeRope takes the config's base and scaling if args have none. It also prefers them if they give the
// same flags as args have, since a config can say more.
func (a *Reader) completeRope(at *model.Attention, config model.Rope) {
	rope, latent := &at.Rope, at.IsLatent()
	if rope.Dim == 0 {
		return
	}
	if rope.Theta == 0 || rope.Theta == math.Trunc(config.Theta) {
		rope.Theta = config.Theta
	}
	switch scaling := rope.Scaling; {
	case scaling == throughFlags(config.Scaling, a.Framework, latent),
		scaling.Kind == "yarn" && config.Scaling.Kind == "yarn" && scaling == yarnFrom(config.Scaling).scaling():
		rope.Scaling = config.Scaling
	case scaling.Kind == "" && (!latent || a.Text("rope_type", "") != "rope"):
		// Scripts set the scaling of models with sinks in code, but a provider records all.
		if rope.Scaling = config.Scaling; a.Origin == args.OfModel || !at.Sinks {
			a.Warnf("the checkpoint's settings have no RoPE scaling; keeping the config's rope_scaling of type %q, "+
				"which changes the logits unless the run set it in code", config.Scaling.Kind)
		}
	}
}

// throughFlags returns the scaling that a run gets from the flags for s.
func throughFlags(s model.RopeScaling, f *Framework, latent bool) model.RopeScaling {
	switch {
	case s.Kind == "yarn":
		y := yarnFrom(s)
		y.truncate = y.truncate || latent || f.OnlyYarn
		if latent && !f.OnlyYarn {
			y.betaFast, y.betaSlow, y.positions = defaultYarn.betaFast, defaultYarn.betaSlow, defaultYarn.positions
		}
		return y.scaling()
	case latent || f.OnlyYarn:
	case s.Kind == "llama3":
		fixed := defaultLlama3
		fixed.Factor = s.Factor
		return fixed
	case s.Kind == "linear" && s.Factor == math.Trunc(s.Factor):
		return s
	}
	return model.RopeScaling{}
}

// scalingGap says what Megatron's flags leave out of a scaling, if anything.
func scalingGap(s model.RopeScaling, f *Framework, latent bool) string {
	left := throughFlags(s, f, latent)
	switch {
	case left == s || s.Kind == "yarn" && left == yarnFrom(s).scaling():
		return ""
	case left.Kind == "yarn":
		return fmt.Sprintf("no flag gives this attention YaRN with original_max_position_embeddings=%d, beta_fast=%v, beta_slow=%v and truncate=%v",
			s.OriginalPositions, s.BetaFast, s.BetaSlow, s.Truncate)
	case left.Kind == "llama3":
		return fmt.Sprintf("no flag gives Llama 3 RoPE original_max_position_embeddings=%d, low_freq_factor=%v and high_freq_factor=%v",
			s.OriginalPositions, s.LowFreqFactor, s.HighFreqFactor)
	}
	text := fmt.Sprintf("no flag gives this attention RoPE scaling of type %q with factor %v", s.Kind, s.Factor)
	if s.Kind == "llama3" {
		text += fmt.Sprintf(", original_max_position_embeddings=%d, low_freq_factor=%v and high_freq_factor=%v", s.OriginalPositions, s.LowFreqFactor, s.HighFreqFactor)
	}
	return text
}

func describeRope(s *args.Settings, a *model.Attention, f *Framework) {
	rope, latent := a.Rope, a.IsLatent()
	if rope.Dim == 0 {
		s.Add("position_embedding_type", "none")
		return
	}
	kept := throughFlags(rope.Scaling, f, latent)
	isYarn := kept.Kind == "yarn"
	s.Add("position_embedding_type", cond.Pick(isYarn && !latent && !f.OnlyYarn, "yarn", "rope"))
	s.Add("rotary_base", args.If(rope.Theta > 0, int(rope.Theta)))
	if !latent {
		s.AddUnless("rotary_percent", rotaryPercent(rope.Dim, a.HeadDim), 1.0)
		s.Add("rotary_interleaved", rope.Interleaved)
	}
	keys := groupedYarn
	switch {
	case f.OnlyYarn:
		keys = typedYarn
		s.Add(ScalingTypeKey, args.If(isYarn, "yarn"))
	case latent:
		keys = latentYarn
		s.Add("rope_type", cond.Pick(isYarn, "yarn", "rope"))
		s.Flag("--no-rope-fusion", !isYarn) // the fused kernel for latent attention is YaRN's
	default:
		s.Add("use_rope_scaling", kept.Kind == "llama3")
		s.Add("rotary_seq_len_interpolation_factor", args.If(kept.Kind == "linear", int(kept.Factor)))
	}
	if kept.Kind == "llama3" {
		s.Add("rope_scaling_factor", kept.Factor)
	}
	if isYarn {
		describeYarn(s, yarnFrom(rope.Scaling), keys)
	}
}

// rotaryPercent does not fall short, since Megatron rounds its product with the head's width down.
func rotaryPercent(rotated, headDim int) float64 {
	percent := float64(rotated) / float64(headDim)
	if int(percent*float64(headDim)) < rotated {
		return math.Nextafter(percent, 1)
	}
	return percent
}

func describeYarn(s *args.Settings, y yarn, keys yarnKeys) {
	s.Add(keys.factor, y.factor)
	s.Add(keys.mscale, y.mscale)
	s.Add(keys.mscaleAllDim, y.mscaleAllDim)
	add := s.Add
	if keys == latentYarn {
		add = s.Record
	}
	add(keys.positions, y.positions)
	add(keys.betaFast, y.betaFast)
	add(keys.betaSlow, y.betaSlow)
	s.Record(truncateKey, y.truncate)
	if keys == groupedYarn && !y.truncate {
		s.Flag("--no-yarn-correction-range-round-to-int", true)
	}
}

// RopeCaveats says what a run or an export would get wrong about the RoPE scaling that args record.
func (arch *Architecture) RopeCaveats() (respelled, ignored string) {
	s := arch.Attention.Rope.Scaling
	y := yarnFrom(s)
	differs := slices.ContainsFunc(AllLayers(arch.Spec), func(l *model.Layer) bool {
		own := l.Attention.Rope.Scaling
		return own.Kind == "yarn" && yarnFrom(own).scaling() != own
	})
	respelled = cond.Text(differs, fmt.Sprintf("the args give YaRN's attention factor as mscale %v and mscale_all_dim %v, "+
		"which compute the same as the model's settings; an export without --config spells it that way", y.mscale, y.mscaleAllDim))
	// pretrain_gpt.py parses and saves the factor, but never hands it to the model.
	ignored = cond.Text(!arch.Framework.OnlyYarn && s.Kind == "llama3" && s.Factor != defaultLlama3.Factor,
		fmt.Sprintf("pretrain_gpt.py ignores --rope-scaling-factor %v and gives Llama 3 RoPE a factor of 8, unless it is set in code", s.Factor))
	return respelled, ignored
}

// Respelled returns a copy of a Spec as args give it back, where there are two ways to say one thing.
func Respelled(spec *model.Spec) *model.Spec {
	spec = spec.Clone()
	for _, layer := range AllLayers(spec) {
		a := &layer.Attention
		if a.Rope.Scaling.Kind == "yarn" && a.Rope.Scaling.Factor != 1 {
			a.Rope.Scaling = yarnFrom(a.Rope.Scaling).scaling()
		}
		if a.Heads == 1 && a.QKNorm == model.QKNormAllHeads {
			a.QKNorm = model.QKNormPerHead
		}
	}
	return spec
}
