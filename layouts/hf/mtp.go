package hf

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// transformers neither loads nor saves multi-token-prediction (MTP) layers, so other tools leave them
// out, paste them back or change the model around them. They need not be what the config says.

// countMTP takes the number of MTP layers from the tensors.
func (s *source) countMTP() error {
	stored, announced := countMTP(s.names, s.spec, s.tensors), len(s.spec.MTP)
	if stored == announced || stored > model.MaxLayers {
		return nil
	}
	_, stated := s.config.Get("num_nextn_predict_layers")
	if err := s.setMTP(stored); err != nil {
		return fmt.Errorf("%s: has %d multi-token-prediction layers: %w", s.where, stored, err)
	}
	if stated || !s.names.MTP.Unannounced {
		s.warn("%s announces %d multi-token-prediction layers, but the weights have %d; the config follows the weights", s.configName, announced, stored)
	}
	return nil
}

func countMTP[V any](names model.Names, spec *model.Spec, tensors map[string]V) (count int) {
	for previous := ""; ; count++ {
		first := names.Of(spec, model.Param{Role: model.MTPEmbeddingNorm, Layer: len(spec.Layers) + count})
		_, hasNorm := tensors[first]
		_, hasProjection := tensors[names.Of(spec, model.Param{Role: model.MTPProjection, Layer: len(spec.Layers) + count})]
		if !hasNorm && !hasProjection || first == previous { // some families have names for one layer only
			return count
		}
		previous = first
	}
}

// findMTPExpertForm notes whether the MTP layers' experts are stored one by one, whatever the others' form.
func (s *source) findMTPExpertForm() {
	name := s.names.Of(s.spec, model.Param{Role: model.Down, Layer: len(s.spec.Layers)})
	s.names.MTP.PerExpert = s.tensors[codesName(s.tensors.schemeOf(s.schemes, name), name)] != nil
}

func (s *source) setMTP(count int) (err error) {
	if s.config, err = s.config.WithMTP(count); err == nil {
		s.spec, err = s.config.Spec()
	}
	return err
}

// announceCarriedMTP returns the config that also counts the MTP layers that are carried whole.
func announceCarriedMTP(m *model.Model, config *model.Config) *model.Config {
	names, _ := config.Names() // the family is known
	if carried := countMTP(names, m.Spec, m.Values); carried > len(m.Spec.MTP) {
		if announced, err := config.WithMTP(carried); err == nil {
			return announced
		}
	}
	return config
}

// checkMTPNames refuses a second MTP layer where the family's names have no number for it.
func checkMTPNames(spec *model.Spec, names model.Names, family string) error {
	nameIn := func(i int) string {
		return names.Of(spec, model.Param{Role: model.MTPEmbeddingNorm, Layer: len(spec.Layers) + i})
	}
	if len(spec.MTP) > 1 && nameIn(0) == nameIn(1) {
		return fmt.Errorf("the model has %d multi-token-prediction layers, but %s has names for only one; --drop 'mtp.*' leaves them out", len(spec.MTP), family)
	}
	return nil
}

// readUnlikeMTP reads a model that did not bind, if the misfit lies in its MTP layers. They are carried whole.
func (s *source) readUnlikeMTP(misfit error) error {
	stored := s.tensors
	end := len(s.spec.Layers) + len(s.spec.MTP)
	inMTP := func(name string, _ *shard.Stored) bool {
		layer := s.names.LayerOf(name)
		return layer >= len(s.spec.Layers) && layer < end
	}
	s.tensors = maps.Clone(stored)
	maps.DeleteFunc(s.tensors, inMTP)
	if s.setMTP(0) != nil {
		return misfit
	}
	if err := s.readTensors(); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		if inMTP(name, nil) {
			s.carryAs(s.publishedName(name), stored[name])
		}
	}
	s.warn("the multi-token-prediction layers are not built as the config says, so they are carried as they are and no training layout gets them: %v", misfit)
	return nil
}

// storedTensors yields the tensors to bind, which leaves out the copies.
func (s *source) storedTensors() iter.Seq[model.Tensor] {
	// A tied embedding may have been saved under the head's name alone.
	head := s.names.Of(s.spec, model.Param{Role: model.Head})
	return func(yield func(model.Tensor) bool) {
		for t := range s.names.Tensors(s.spec) {
			if t.Presence == model.Copy || t.Presence == model.TiedCopy {
				continue
			}
			if t.Param.Role == model.Embedding && s.spec.Tied && s.tensors[t.Name] == nil && s.tensors[head] != nil {
				t.Name = head
			}
			if !yield(t) {
				return
			}
		}
	}
}

// takeCopies takes the tensors that usually repeat the embedding or the head out of left.
func (s *source) takeCopies(left map[string]*shard.Stored) error {
	m := s.checkpoint.Model
	m.Copies.Unproved = shard.Values{}
	for _, t := range s.names.Copies(s.spec) {
		scheme, name, stored := s.tensors.schemeOf(s.schemes, t.Name), s.publishedName(t.Name), left[t.Name]
		if scheme != nil && t.Presence == model.Copy {
			for _, part := range scheme.Parts() {
				if stored := left[part.Name(t.Name)]; stored != nil {
					s.carryAs(part.Name(name), stored)
					delete(left, part.Name(t.Name))
				}
			}
			s.warn("%s is quantised: it is the MTP layer's own, and is carried", name)
			continue
		}
		if err := s.checkDType(t, scheme); err != nil {
			return err
		}
		if delete(left, t.Name); stored == nil {
			if t.Presence == model.Copy {
				m.Copies.Absent = append(m.Copies.Absent, name)
			}
			continue
		}
		m.Copies.Unproved[name], s.checkpoint.Tensors = stored, append(s.checkpoint.Tensors, shard.Views(stored)...)
	}
	sampled, warnings, err := m.SampleCopies()
	if err != nil {
		return fmt.Errorf("%s: %w", s.where, err)
	}
	s.checkpoint.Model, s.checkpoint.Warnings = sampled, append(s.checkpoint.Warnings, warnings...)
	return nil
}

// publishedName replaces the prefix that a name was stored with by the family's.
func (s *source) publishedName(name string) string {
	published, _ := s.config.Names() // the family is known
	return published.Prefix + strings.TrimPrefix(name, s.names.Prefix)
}
