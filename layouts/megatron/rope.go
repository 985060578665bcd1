package megatron

import (
	"cmp"
	"fmt"
	"math"

	"github.com/moeckpt/moeckpt/model"
)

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
	truncateKey         = "yarn_correction_range_round_to_int"
	mindSpeedScalingKey = "rope_scaling_type"
)

var (
	groupedYarn = yarnKeys{"rotary_scaling_factor", "yarn_beta_fast", "yarn_beta_slow", "mscale", "mscale_all_dim", "yarn_original_max_position_embeddings"}
	// Only the factor and the scales of latentYarn have flags.
	latentYarn    = yarnKeys{"rotary_scaling_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "original_max_position_embeddings"}
	mindSpeedYarn = yarnKeys{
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

func (a *args) rope(dim int) model.Rope {
	latent := a.on("multi_latent_attention")
	positions := a.text("position_embedding_type", "rope")
	if positions != "rope" && positions != "yarn" && !latent && !a.on("use_rotary_position_embeddings") {
		a.reject("position_embedding_type", "rope or yarn")
	}
	r := model.Rope{Dim: dim, Theta: a.number("rotary_base", 0), Interleaved: latent || a.on("rotary_interleaved")}
	switch mindSpeed := a.text(mindSpeedScalingKey, ""); {
	case mindSpeed == "yarn":
		r.Scaling = a.yarn(mindSpeedYarn).scaling()
	case mindSpeed != "":
		a.reject(mindSpeedScalingKey, "yarn or None")
	case latent && a.text("rope_type", "yarn") == "yarn":
		y := a.yarn(latentYarn)
		if !a.knows("rope_type") { // release 0.13 has no separate original length
			y.positions = a.size(keyPositions, y.positions, maxLength)
		}
		r.Scaling = y.scaling()
	case !latent && positions == "yarn":
		r.Scaling = a.yarn(groupedYarn).scaling()
	case !latent && a.on("use_rope_scaling"):
		r.Scaling = defaultLlama3
		r.Scaling.Factor = a.number("rope_scaling_factor", defaultLlama3.Factor)
	case !latent && a.on("rotary_seq_len_interpolation_factor"):
		r.Scaling = model.RopeScaling{Kind: "linear", Factor: a.number("rotary_seq_len_interpolation_factor", 1)}
	}
	return r
}

func (a *args) yarn(keys yarnKeys) yarn {
	d := defaultYarn
	if keys == mindSpeedYarn { // their names in older releases
		d.betaFast, d.betaSlow = a.number("rope_scaling_beta_fast", d.betaFast), a.number("rope_scaling_beta_slow", d.betaSlow)
	}
	return yarn{
		factor:   cmp.Or(a.number(keys.factor, 0), d.factor),
		betaFast: a.number(keys.betaFast, d.betaFast), betaSlow: a.number(keys.betaSlow, d.betaSlow),
		mscale: a.number(keys.mscale, d.mscale), mscaleAllDim: a.number(keys.mscaleAllDim, d.mscaleAllDim),
		positions: a.size(keys.positions, d.positions, maxLength),
		truncate:  !a.has(truncateKey) || a.on(truncateKey),
	}
}

// throughFlags returns what is left of a scaling when it is said in flags and read back.
func throughFlags(s model.RopeScaling, k kind, latent bool) model.RopeScaling {
	switch {
	case s.Kind == "yarn":
		y := yarnFrom(s)
		y.truncate = y.truncate || latent || k == kindMindSpeed
		if latent && k != kindMindSpeed {
			y.betaFast, y.betaSlow, y.positions = defaultYarn.betaFast, defaultYarn.betaSlow, defaultYarn.positions
		}
		return y.scaling()
	case latent || k == kindMindSpeed:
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
func scalingGap(s model.RopeScaling, k kind, latent bool) string {
	left := throughFlags(s, k, latent)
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

func describeRope(s *settings, a *model.Attention, k kind) {
	rope, latent := a.Rope, a.IsLatent()
	kept := throughFlags(rope.Scaling, k, latent)
	isYarn := kept.Kind == "yarn"
	s.add("position_embedding_type", pick(isYarn && !latent && k != kindMindSpeed, "yarn", "rope"))
	s.add("rotary_base", ifSet(rope.Theta > 0, int(rope.Theta)))
	if !latent {
		// Megatron rounds the product down, so the share must not fall short.
		percent := float64(rope.Dim) / float64(a.HeadDim)
		if int(percent*float64(a.HeadDim)) < rope.Dim {
			percent = math.Nextafter(percent, 1)
		}
		s.addUnless("rotary_percent", percent, 1.0)
		s.add("rotary_interleaved", rope.Interleaved)
	}
	keys := groupedYarn
	switch {
	case k == kindMindSpeed:
		keys = mindSpeedYarn
		s.add(mindSpeedScalingKey, ifSet(isYarn, "yarn"))
	case latent:
		keys = latentYarn
		s.add("rope_type", pick(isYarn, "yarn", "rope"))
		s.flag("--no-rope-fusion", !isYarn) // the fused kernel for latent attention is YaRN's
	default:
		s.add("use_rope_scaling", kept.Kind == "llama3")
		s.add("rotary_seq_len_interpolation_factor", ifSet(kept.Kind == "linear", int(kept.Factor)))
	}
	if kept.Kind == "llama3" {
		s.add("rope_scaling_factor", kept.Factor)
	}
	if isYarn {
		describeYarn(s, yarnFrom(rope.Scaling), keys)
	}
}

func describeYarn(s *settings, y yarn, keys yarnKeys) {
	s.add(keys.factor, y.factor)
	s.add(keys.mscale, y.mscale)
	s.add(keys.mscaleAllDim, y.mscaleAllDim)
	add := s.add
	if keys == latentYarn {
		add = s.record
	}
	add(keys.positions, y.positions)
	add(keys.betaFast, y.betaFast)
	add(keys.betaSlow, y.betaSlow)
	s.record(truncateKey, y.truncate)
	if keys == groupedYarn && !y.truncate {
		s.flag("--no-yarn-correction-range-round-to-int", true)
	}
}

// llama3Gap says that pretrain_gpt.py parses and saves the factor, but never hands it to the model.
func llama3Gap(s model.RopeScaling, k kind) caveat {
	return caveat{k != kindMindSpeed && s.Kind == "llama3" && s.Factor != defaultLlama3.Factor,
		fmt.Sprintf("pretrain_gpt.py ignores --rope-scaling-factor %v and gives Llama 3 RoPE a factor of 8, unless it is set in code", s.Factor)}
}

// ignoredFlags warns of recorded settings that the run may not have used. Megatron-Bridge uses them all.
func (r *reading) ignoredFlags() []string {
	a, scaling := r.args, summarise(r.spec).attention.Rope.Scaling
	if a.bridge || r.fromConfig {
		return nil
	}
	llama3 := llama3Gap(scaling, r.kind)
	llama3.text += "; if this run did not set it, the factor in the config should be 8"
	before019 := a.knows("train_iters") && !a.knows("mtp_detach_heads")
	return applying(llama3, caveat{before019 && a.on("rotary_seq_len_interpolation_factor") && scaling.Kind == "linear",
		"before release 0.19 pretrain_gpt.py ignores --rotary-seq-len-interpolation-factor; unless this run set it in code, the config should have no rope_scaling"})
}

// respelledYarn says that args hold other numbers than the config for the same attention factor.
func respelledYarn(s model.RopeScaling) caveat {
	y := yarnFrom(s)
	return caveat{s.Kind == "yarn" && y.scaling() != s, fmt.Sprintf("the args give YaRN's attention factor as mscale %v and mscale_all_dim %v, "+
		"which compute the same as the model's settings; an export without --config spells it that way", y.mscale, y.mscaleAllDim)}
}
