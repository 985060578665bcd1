package model

import (
	"bytes"
	"slices"
)

// This file holds the keys of the families with hybrid attention. Their Blueprint's Attention is that of the windowed layers.

// absorbHybrid takes the attention of each type of layer from spec. windowed stands if no layer has a window.
func (b *Blueprint) absorbHybrid(spec *Spec, windowed Attention) {
	for i := range len(spec.Layers) + len(spec.MTP) {
		if a := spec.Layer(i).Attention; a.IsHybrid() && b.global.IsHybrid() {
			if a.Window > 0 {
				windowed = a
			} else {
				b.global = a
			}
			b.Attention = windowed
		}
	}
}

// ropeByLayerType lets tie bind the two objects in rope_parameters. A config without the key has the family's default.
func (k *Keys) ropeByLayerType(tie func(windowed, global *Keys)) {
	const key = "rope_parameters"
	if k.object.Child("rope_scaling") != nil {
		k.fail("rope_scaling is set, which is not supported for this family")
	}
	all, usual := k.object.Child(key), k.defaults.Child(key)
	stated := all != nil
	if !stated {
		all = usual.Clone()
	}
	windowed, global := all.Child("sliding_attention"), all.Child("full_attention")
	if windowed == nil || global == nil {
		k.fail("%s must have both sliding_attention and full_attention", key)
		return
	}
	tie(k.within(windowed), k.within(global))
	if !stated && (k.mode == creating || k.mode == updating && !bytes.Equal(all.Bytes(), usual.Bytes())) {
		k.put(key, all)
	}
}

// ropeType refuses any type of RoPE but one.
func (k *Keys) ropeType(want string) {
	if got := get(k, "rope_type|type", texts); got != want {
		k.fail("rope_type is %q, which is not supported for this family; want %q", got, want)
	}
	k.refuseOthers("factor", 1)
}

// rotatedShare ties partial_rotary_factor, which transformers multiplies by the head's width and rounds down to a multiple of step.
func (k *Keys) rotatedShare(rotated *int, headDim, step int) {
	const key = "partial_rotary_factor"
	share := get(k, key, floats(true))
	if share == 0 {
		share = 1
	}
	if current := int(min(share, 2)*float64(headDim)) / step * step; k.mode == reading {
		*rotated = current
	} else if current != *rotated {
		k.put(key, shareOf(*rotated, headDim))
	}
}

// alsoSpelt ties a key that only a model's own code reads, after the one that transformers reads. It counts if that is absent.
func alsoSpelt[T comparable](k *Keys, key string, otherIsSet bool, variable *T, c codec[T]) {
	if has := k.object.Value(key) != nil; k.mode == creating || has && (k.mode == updating || !otherIsSet) {
		bind(k, key, variable, c)
	}
}

// listedTwice is layerFlags for a list that transformers reads, and that of numbers which a model's own code reads.
// There a 0 stands for the second word.
func (k *Keys) listedTwice(b *Blueprint, key, numbersKey string, layers *[]int, words [2]string, usual func(layer int) bool) {
	if k.mode != updating || k.object.Has(numbersKey) {
		layerFlags(k, b, numbersKey, layers, [2]int{1, 0}, integers(0, 1, false), usual)
	}
	if numbered := *layers; k.mode == reading {
		usual = func(i int) bool { return slices.Contains(numbered, i) }
	}
	layerFlags(k, b, key, layers, words, texts, usual)
}
