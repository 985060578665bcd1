package model

import (
	"cmp"
	"fmt"
)

// Rope describes rotary positions. The zero value is none.
type Rope struct {
	Dim   int
	Theta float64
	// Interleaved pairs adjacent channels; otherwise channel i pairs with i + Dim/2.
	Interleaved bool
	Scaling     RopeScaling
}

// RopeScaling stretches RoPE for long contexts, with the meaning that transformers gives each
// setting. The zero value is none.
type RopeScaling struct {
	// Kind is the rope_type: "yarn", "llama3", "linear", or one that can be carried but not run.
	Kind              string
	Factor            float64
	OriginalPositions int
	// YaRN. Mscale, MscaleAllDim and AttentionFactor are 0 when not given.
	BetaFast, BetaSlow   float64
	Mscale, MscaleAllDim float64
	AttentionFactor      float64
	Truncate             bool
	// Llama 3.
	LowFreqFactor, HighFreqFactor float64
}

func (r *Rope) normalise(latent bool) {
	if r.Dim == 0 {
		*r = Rope{}
	}
	given := r.Scaling
	kept := RopeScaling{Kind: given.Kind, Factor: given.Factor, OriginalPositions: given.OriginalPositions}
	if latent { // latent attention scales its logits by this under every kind of scaling
		kept.MscaleAllDim = given.MscaleAllDim
	}
	switch given.Kind {
	case "yarn":
		kept = given
		kept.BetaFast, kept.BetaSlow = cmp.Or(given.BetaFast, 32), cmp.Or(given.BetaSlow, 1)
		kept.LowFreqFactor, kept.HighFreqFactor = 0, 0
	case "llama3":
		kept.LowFreqFactor, kept.HighFreqFactor = given.LowFreqFactor, given.HighFreqFactor
	case "linear":
		kept.OriginalPositions = 0
	}
	unstretched := (kept.Kind == "yarn" || kept.Kind == "linear") && kept.Factor == 1 && cmp.Or(kept.AttentionFactor, 1) == 1
	if kept.Kind == "" || kept.Kind == "default" || unstretched {
		kept = RopeScaling{}
	}
	r.Scaling = kept
}

func (r *Rope) check(headDim int) error {
	if r.Dim%2 != 0 {
		return fmt.Errorf("RoPE rotates pairs, but has %d channels", r.Dim)
	}
	s := r.Scaling
	return cmp.Or(
		inRange("the number of rotated channels", r.Dim, 0, headDim),
		inRange("the original context length", s.OriginalPositions, 0, maxLength),
		finite("a RoPE setting", r.Theta, s.Factor, s.BetaFast, s.BetaSlow, s.Mscale, s.MscaleAllDim, s.AttentionFactor, s.LowFreqFactor, s.HighFreqFactor),
	)
}
