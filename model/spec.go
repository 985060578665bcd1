// Package model owns the logical model, and knows nothing of files. Its file names say their jobs:
//
//	spec, layer, param   an architecture in neutral terms, and the parameters that follow from it
//	block_*              one kind of block each: its settings and its table of parameters
//	family_*             one Hugging Face family each, declared once for reading and writing
//	config_*             config.json, and the ties between its keys and a Spec
//	hf_*                 the Hugging Face tensors that hold the parameters
//	edit_*               casts, drops and zero experts, as lazy views of a Model
package model

import (
	"cmp"
	"fmt"
	"slices"
)

// Spec describes an architecture layer by layer. Two Specs that compute the same function from the
// same parameters are equal field by field: a setting that has no effect is left at zero.
type Spec struct {
	Hidden int
	Vocab  int
	// VocabPadded says that the true vocabulary is unknown, so Vocab counts padding rows too.
	VocabPadded bool
	// Tied says that the embedding is also the head.
	Tied    bool
	NormEps float64
	// ZeroCentredNorms says that the norms multiply by 1 + weight. See ZeroCentred.
	ZeroCentredNorms bool
	// ScaledEmbedding multiplies embedded tokens by sqrt(Hidden). LogitCap, unless 0, makes the logits LogitCap * tanh(logits / LogitCap).
	ScaledEmbedding bool
	LogitCap        float64
	MaxPositions    int
	Layers          []Layer
	// MTP lists the multi-token-prediction layers, which are numbered after Layers.
	MTP []Layer
}

// Clone returns a copy that shares nothing with s.
func (s *Spec) Clone() *Spec {
	clone := *s
	clone.Layers, clone.MTP = slices.Clone(s.Layers), slices.Clone(s.MTP)
	return &clone
}

// Layer returns layer i, counting on into MTP.
func (s *Spec) Layer(i int) *Layer {
	if i < len(s.Layers) {
		return &s.Layers[i]
	}
	return &s.MTP[i-len(s.Layers)]
}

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
		finite("the cap on the logits", s.LogitCap),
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
		layer.SharesFinalNorm = layer.SharesFinalNorm && i >= len(s.Layers)
		experts += layer.MoE.routed()
	}
	return cmp.Or(inRange("the number of experts in all layers", experts, 0, MaxExperts), s.checkSharedIndexers(), s.checkHyper())
}
