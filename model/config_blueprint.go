package model

import (
	"cmp"
	"slices"
)

// Blueprint is a Spec as configs state one: a single layer that has everything, and lists of the
// layers that lack a part of it.
type Blueprint struct {
	Hidden, Vocab, MaxPositions       int
	Tied                              bool
	NormEps                           float64
	ZeroCentredNorms, ScaledEmbedding bool
	LogitCap                          float64
	// Depth counts the layers, and MTP the multi-token-prediction layers after them, which have
	// everything.
	Depth, MTP int
	Layer
	// DenseLayers have no MoE block, GlobalLayers no attention window or chunk, and NoRopeLayers no
	// RoPE, and so no weightless QK norm. Only NoRopeLayers have the Temperature.
	DenseLayers, GlobalLayers, NoRopeLayers []int
	// Without lists, for any kind of block, the layers that lack it.
	Without map[BlockKind][]int

	sparse sparseLayers
	// global is the attention of the GlobalLayers, if that is hybrid.
	global Attention
	// mtpIs says which of the lists above the MTP layers count as in.
	mtpIs struct{ dense, global, noRope bool }
}

func (b *Blueprint) spec() (*Spec, error) {
	if err := cmp.Or(inRange("the number of layers", b.Depth, 1, MaxLayers), inRange("the number of prediction layers", b.MTP, 0, MaxLayers)); err != nil {
		return nil, err
	}
	spec := &Spec{
		Hidden: b.Hidden, Vocab: b.Vocab, Tied: b.Tied, NormEps: b.NormEps, MaxPositions: b.MaxPositions,
		ZeroCentredNorms: b.ZeroCentredNorms, ScaledEmbedding: b.ScaledEmbedding, LogitCap: b.LogitCap,
		Layers: make([]Layer, b.Depth), MTP: make([]Layer, b.MTP),
	}
	for i := range b.Depth + b.MTP {
		*spec.Layer(i) = b.layer(i)
	}
	if err := spec.Normalise(); err != nil {
		return nil, err
	}
	return spec, nil
}

func (b *Blueprint) layer(i int) Layer {
	layer := b.Layer
	for _, def := range blockDefs {
		if def.in(&layer) && slices.Contains(b.Without[def.kind], i) {
			def.settings(&layer).SetZero()
		}
	}
	b.sparse.apply(i, &layer)
	attention, mtp := &layer.Attention, i >= b.Depth
	if slices.Contains(b.DenseLayers, i) || mtp && b.mtpIs.dense {
		layer.MoE = MoE{}
	}
	if slices.Contains(b.GlobalLayers, i) || mtp && b.mtpIs.global {
		*attention = cmp.Or(b.global, *attention)
		attention.Window, attention.Chunk = 0, 0
	}
	if noRope := slices.Contains(b.NoRopeLayers, i) || mtp && b.mtpIs.noRope; !noRope {
		attention.Temperature = Temperature{}
		return layer
	}
	attention.Rope = Rope{}
	if attention.QKNorm == QKNormWeightless {
		attention.QKNorm = ""
	}
	return layer
}

// absorb is the inverse of spec. A part that no layer has stays as it was.
func (b *Blueprint) absorb(spec *Spec) {
	b.Hidden, b.Vocab, b.Tied, b.NormEps, b.MaxPositions = spec.Hidden, spec.Vocab, spec.Tied, spec.NormEps, spec.MaxPositions
	b.ZeroCentredNorms, b.ScaledEmbedding, b.LogitCap = spec.ZeroCentredNorms, spec.ScaledEmbedding, spec.LogitCap
	b.Depth, b.MTP = len(spec.Layers), len(spec.MTP)
	if b.MTP > 0 {
		b.mtpIs.global = spec.MTP[0].Attention.Window == 0
	}
	plainRope, windowed := b.Attention.Rope, b.Attention
	for i := b.Depth + b.MTP - 1; i >= 0; i-- {
		layer, before := spec.Layer(i), b.Attention
		b.Double, b.Hyper = layer.Double, cmp.Or(layer.Hyper, b.Hyper)
		if layer.Dense > 0 {
			b.DenseActivation = layer.DenseActivation
		}
		for _, def := range blockDefs {
			if def.in(layer) {
				def.settings(&b.Layer).Set(def.settings(layer))
			}
		}
		attention := &b.Attention
		attention.Window, attention.Chunk = cmp.Or(attention.Window, before.Window), cmp.Or(attention.Chunk, before.Chunk)
		if attention.Rope.Dim == 0 {
			attention.Rope, attention.QKNorm = before.Rope, cmp.Or(attention.QKNorm, before.QKNorm)
		} else {
			attention.Temperature = before.Temperature
		}
	}
	if b.sparse.absorb(spec, &plainRope); b.Attention.IsCompressed() {
		b.Attention.Rope.Theta, b.Attention.Rope.Scaling = plainRope.Theta, plainRope.Scaling
	}
	b.absorbHybrid(spec, windowed)
	b.Without = map[BlockKind][]int{}
	for _, def := range blockDefs {
		b.Without[def.kind] = b.layersWhere(func(i int) bool { return !def.in(&spec.Layers[i]) })
	}
	b.DenseLayers = b.Without[MoEBlock]
	b.GlobalLayers = b.layersWhere(func(i int) bool { return spec.Layers[i].Attention.Window+spec.Layers[i].Attention.Chunk == 0 })
	b.NoRopeLayers = b.layersWhere(func(i int) bool { return spec.Layers[i].Attention.Rope.Dim == 0 })
}

func (b *Blueprint) layersWhere(test func(layer int) bool) []int {
	var layers []int
	for i := range b.Depth {
		if test(i) {
			layers = append(layers, i)
		}
	}
	return layers
}
