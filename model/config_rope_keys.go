package model

import (
	"cmp"

	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// transformers 4 keeps rope_theta beside a rope_scaling object; 5 keeps both in rope_parameters,
// and reads the older spelling too.

// ropeObject returns the key and the object that hold the config's RoPE settings, if any does.
func (k *Keys) ropeObject() (string, *pyjson.Object) {
	for _, key := range []string{"rope_scaling", "rope_parameters"} {
		if settings := k.object.Child(key); settings != nil {
			return key, settings
		}
	}
	return "rope_scaling", nil
}

func (k *Keys) within(settings *pyjson.Object) *Keys {
	return &Keys{root: k.root, object: settings, mode: k.mode, err: k.err}
}

// ropeFloat ties a number that may stand inside the RoPE object or beside it.
func (k *Keys) ropeFloat(key string, n *float64) {
	k.Harmless(key)
	if _, settings := k.ropeObject(); !settings.Has(key) || settings.Value(key) == nil {
		k.Float(key, n)
	} else if bind(k.within(settings), key, n, floats(false)) && k.object.Has(key) {
		k.put(key, *n)
	}
}

func (k *Keys) rotatedChannels(headDim int, rotated *int) {
	const key = "partial_rotary_factor"
	if !k.defaults.Has(key) {
		_, settings := k.ropeObject()
		k.within(settings).refuseOthers(key, 1)
		k.refuseOthers(key, 1)
		*rotated = headDim
		return
	}
	share := shareOf(*rotated, headDim)
	k.ropeFloat(key, &share)
	*rotated = int(min(share, 2) * float64(headDim))
}

// shareOf raises a quotient a little if it falls short, since transformers rounds its product with headDim down.
func shareOf(rotated, headDim int) float64 {
	share := float64(rotated) / float64(max(headDim, 1))
	if int(share*float64(headDim)) < rotated {
		share += 1e-9
	}
	return share
}

func (k *Keys) rope(b *Blueprint) {
	k.ropeFloat("rope_theta", &b.Attention.Rope.Theta)
	k.ropeScaling(b)
}

func (k *Keys) ropeScaling(b *Blueprint) {
	rope, current := &b.Attention.Rope, k.readScaling(b)
	if k.mode == reading {
		rope.Scaling = current
	} else if current != rope.Scaling || k.mode == creating {
		k.writeScaling(rope.Scaling)
	}
}

func scalingFloats(s *RopeScaling) []namedFloat {
	return []namedFloat{
		{"factor", &s.Factor}, {"beta_fast", &s.BetaFast}, {"beta_slow", &s.BetaSlow},
		{"mscale", &s.Mscale}, {"mscale_all_dim", &s.MscaleAllDim}, {"attention_factor", &s.AttentionFactor},
		{"low_freq_factor", &s.LowFreqFactor}, {"high_freq_factor", &s.HighFreqFactor},
	}
}

type namedFloat struct {
	key   string
	value *float64
}

const originalPositionsKey = "original_max_position_embeddings"

func (k *Keys) readScaling(b *Blueprint) RopeScaling {
	for _, key := range []string{"rope_scaling", "rope_parameters"} {
		value := k.object.Value(key)
		if _, ok := value.(*pyjson.Object); !ok && value != nil {
			k.fail("%s is %s; want an object or null", key, pyjson.Show(value))
		}
	}
	key, settings := k.ropeObject()
	if settings.Child("full_attention") != nil || settings.Child("sliding_attention") != nil {
		k.fail("%s differs by layer type, which is not supported", key)
	}
	settings = cmp.Or(settings, k.defaults.Child("rope_scaling"))
	in, lengths := k.within(settings), integers(0, maxLength, true)
	s := RopeScaling{
		Kind:              cmp.Or(get(in, "rope_type", texts), get(in, "type", texts)),
		OriginalPositions: cmp.Or(get(k, originalPositionsKey, lengths), get(in, originalPositionsKey, lengths), b.MaxPositions),
		Truncate:          !settings.Has("truncate") || get(in, "truncate", booleans),
	}
	for _, field := range scalingFloats(&s) {
		*field.value = get(in, field.key, floats(true))
	}
	switch {
	case s.Factor > 0:
	case s.Kind == "yarn":
		s.Factor = float64(b.MaxPositions) / float64(s.OriginalPositions)
	case s.Kind == "linear" || s.Kind == "llama3":
		k.fail("%s has no factor, which %s scaling needs", key, s.Kind)
	}
	rope := Rope{Dim: 2, Scaling: s}
	rope.normalise(b.Attention.IsLatent())
	return rope.Scaling
}

func (k *Keys) writeScaling(s RopeScaling) {
	key, settings := k.ropeObject()
	// Where the family is scaled by default, null would not say "none" to transformers 5.
	if s.Kind == "" && key == "rope_scaling" && !settings.Has("rope_theta") && !k.defaults.Has(key) && !k.object.Has("rope_parameters") {
		k.put(key, nil)
		return
	}
	settings = cmp.Or(settings, pyjson.New())
	k.put(key, settings)
	k.within(settings).put("rope_type|type", cmp.Or(s.Kind, "default"))
	keep := func(key string, value any, given bool) {
		if given {
			settings.Set(key, value)
		} else {
			settings.Delete(key)
		}
	}
	for _, field := range scalingFloats(&s) {
		keep(field.key, *field.value, *field.value != 0)
	}
	keep(originalPositionsKey, s.OriginalPositions, s.OriginalPositions != 0)
	keep("truncate", false, s.Kind == "yarn" && !s.Truncate)
	if s.OriginalPositions != 0 && k.object.Has(originalPositionsKey) {
		k.put(originalPositionsKey, s.OriginalPositions)
	}
}
