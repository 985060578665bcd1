package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
)

// Limits on an architecture. They lie far above a trillion-parameter model, keep arithmetic inside
// an int, and bound the work that a hostile config can ask for.
const (
	MaxLayers = 1 << 10
	// MaxExperts bounds the experts of all layers together.
	MaxExperts = 1 << 18

	maxSize          = 1 << 22 // along one axis of a parameter
	maxLayerElements = 1 << 44
	maxLength        = 1 << 40 // of a sequence
)

// Normalise clears the settings that have no effect and fills in those that have a usual value, in
// place. It refuses an architecture that is impossible or beyond the limits. Call it on every Spec
// built from a file, before asking for its parameters.
func (s *Spec) Normalise() error {
	layers := len(s.Layers) + len(s.MTP)
	if err := cmp.Or(
		inRange("the number of layers", len(s.Layers), 1, MaxLayers),
		inRange("the number of prediction layers", len(s.MTP), 0, MaxLayers),
		inRange("the hidden size", s.Hidden, 1, maxSize),
		inRange("the vocabulary", s.Vocab, 1, maxSize),
		inRange("the context length", s.MaxPositions, 0, maxLength),
		finite("the norm's epsilon", s.NormEps),
	); err != nil {
		return err
	}
	if len(s.MTP) == 0 {
		s.MTP = nil
	}
	experts := 0
	for i := range layers {
		layer := s.Layer(i)
		if err := layer.normalise(s.Hidden); err != nil {
			return fmt.Errorf("layer %d: %w", i, err)
		}
		experts += layer.MoE.Experts + layer.MoE.ZeroExperts
	}
	return inRange("the number of experts in all layers", experts, 0, MaxExperts)
}

func (l *Layer) normalise(hidden int) error {
	if err := l.Attention.normalise(); err != nil {
		return err
	}
	if l.MoE.Experts == 0 {
		l.MoE = MoE{}
	} else if err := l.MoE.normalise(hidden); err != nil {
		return err
	}
	if l.MoE.Experts > 0 && !l.Double {
		l.Dense = 0
		return nil
	}
	return inRange("the dense width", l.Dense, 1, maxSize)
}

func (a *Attention) normalise() error {
	if a.Latent.KVRank == 0 {
		a.Latent = Latent{}
	} else {
		a.KVHeads = a.Heads
	}
	if a.Temperature.Scale == 0 {
		a.Temperature = Temperature{}
	}
	a.Rope.normalise(a.IsLatent())
	scaling := a.Rope.Scaling
	if err := cmp.Or(
		inRange("the number of heads", a.Heads, 1, maxSize),
		inRange("the number of key-value heads", a.KVHeads, 1, a.Heads),
		inRange("the head size", a.HeadDim, 1, maxSize/max(a.Heads, 1)),
		inRange("the value head size", a.ValueDim(), 1, maxSize/max(a.Heads, 1)),
		inRange("the number of rotated channels", a.Rope.Dim, 0, a.HeadDim),
		inRange("the query rank", a.Latent.QRank, 0, maxSize),
		inRange("the key-value rank", a.Latent.KVRank, 0, maxSize),
		inRange("the attention window", a.Window, 0, maxLength),
		inRange("the attention chunk", a.Chunk, 0, maxLength),
		inRange("the original context length", scaling.OriginalPositions, 0, maxLength),
		finite("an attention setting", a.ClipQKV, a.Temperature.Floor, a.Temperature.Scale, a.Latent.NormEps),
		finite("a RoPE setting", a.Rope.Theta, scaling.Factor, scaling.BetaFast, scaling.BetaSlow, scaling.Mscale,
			scaling.MscaleAllDim, scaling.AttentionFactor, scaling.LowFreqFactor, scaling.HighFreqFactor),
	); err != nil {
		return err
	}
	switch {
	case a.Heads%a.KVHeads != 0:
		return fmt.Errorf("%d key-value heads do not divide %d heads", a.KVHeads, a.Heads)
	case a.Rope.Dim%2 != 0:
		return fmt.Errorf("RoPE rotates pairs, but has %d channels", a.Rope.Dim)
	case a.Latent.Rescale && a.Latent.QRank == 0:
		return errors.New("rescaled latent attention needs a query rank")
	}
	return nil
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

func (m *MoE) normalise(hidden int) error {
	m.Activation.Kind = cmp.Or(m.Activation.Kind, SwiGLU)
	if m.Activation.Kind != ClampedSwiGLU {
		m.Activation = Activation{Kind: m.Activation.Kind}
	}
	m.SharedScale = m.SharedScale && m.Shared > 0
	return cmp.Or(
		inRange("the number of experts", m.Experts, 1, MaxExperts),
		inRange("the number of zero experts", m.ZeroExperts, 0, MaxExperts),
		inRange("the expert width", m.Width, 1, min(maxSize, maxLayerElements/hidden/max(m.Experts+m.ZeroExperts, 1))),
		inRange("the shared width", m.Shared, 0, maxSize),
		finite("an activation setting", m.Activation.Alpha, m.Activation.Limit),
		m.Router.normalise(m.Experts+m.ZeroExperts),
	)
}

func (r *Router) normalise(routed int) error {
	r.Scale = cmp.Or(r.Scale, 1)
	r.Groups, r.TopGroups = groupLimit(r.Groups, r.TopGroups)
	if r.Groups > 0 {
		if routed%r.Groups != 0 || routed/r.Groups < 2 {
			return fmt.Errorf("%d experts do not form %d equal groups of two or more", routed, r.Groups)
		}
		if err := inRange("the number of groups chosen", r.TopGroups, 1, r.Groups); err != nil {
			return err
		}
		routed = routed / r.Groups * r.TopGroups
	}
	return cmp.Or(inRange("the number of experts for each token", r.TopK, 1, routed), finite("the router's scale", r.Scale))
}

// groupLimit returns zeros for a limit that excludes no expert.
func groupLimit(groups, top int) (int, int) {
	if groups <= 1 || top == groups {
		return 0, 0
	}
	return groups, top
}

func inRange(what string, value, least, most int) error {
	if value < least || value > most {
		return fmt.Errorf("%s is %d; want %d to %d", what, value, least, most)
	}
	return nil
}

func finite(what string, values ...float64) error {
	for _, value := range values {
		if !(value >= 0) || math.IsInf(value, 0) {
			return fmt.Errorf("%s is %v; want a finite number, not negative", what, value)
		}
	}
	return nil
}
