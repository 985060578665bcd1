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
	if err := s.setMTP(stored); err != nil {
		return fmt.Errorf("%s: has %d multi-token-prediction layers: %w", s.where, stored, err)
	}
	s.warn("%s announces %d multi-token-prediction layers, but the weights have %d; the config follows the weights", s.configName, announced, stored)
	return nil
}

func countMTP[V any](names model.Names, spec *model.Spec, tensors map[string]V) (count int) {
	for {
		if _, stored := tensors[names.Of(spec, model.Param{Role: model.MTPProjection, Layer: len(spec.Layers) + count})]; !stored {
			return count
		}
		count++
	}
}

func (s *source) setMTP(count int) (err error) {
	if s.config, err = configWithMTP(s.spec, s.config, count); err == nil {
		s.spec, err = s.config.Spec()
	}
	return err
}

func configWithMTP(spec *model.Spec, base *model.Config, count int) (*model.Config, error) {
	spec = spec.Clone()
	spec.MTP = slices.Repeat([]model.Layer{*spec.Layer(len(spec.Layers) + len(spec.MTP) - 1)}, count)
	return model.ConfigFor(spec, base)
}

// announceCarriedMTP returns the config that also counts the MTP layers that are carried whole.
func announceCarriedMTP(m *model.Model, config *model.Config) *model.Config {
	names, _ := config.Names() // the family is known
	if carried := countMTP(names, m.Spec, m.Values); carried > len(m.Spec.MTP) {
		if announced, err := configWithMTP(m.Spec, config, carried); err == nil {
			return announced
		}
	}
	return config
}

// readUnlikeMTP reads a model that did not bind, if the misfit lies in its MTP layers. They may have
// kept their experts unfused. If they differ in any other way, they are carried whole.
func (s *source) readUnlikeMTP(unfused model.Names, misfit error) error {
	if retry := *s; unfused.Experts != s.names.Experts && retry.readTensors(unfused) == nil {
		*s = retry
		return nil
	}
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
	if err := s.readTensors(s.names); err != nil {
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
func (s *source) storedTensors(mtpNames model.Names) iter.Seq[model.Tensor] {
	// A tied embedding may have been saved under the head's name alone.
	head := s.names.Of(s.spec, model.Param{Role: model.Head})
	return func(yield func(model.Tensor) bool) {
		each := func(names model.Names, first, end int) bool {
			for t := range names.Tensors(s.spec) {
				if t.Presence == model.Copy || t.Presence == model.TiedCopy || t.Param.Layer < first || t.Param.Layer >= end {
					continue
				}
				if t.Param.Role == model.Embedding && s.spec.Tied && s.tensors[t.Name] == nil && s.tensors[head] != nil {
					t.Name = head
				}
				if !yield(t) {
					return false
				}
			}
			return true
		}
		depth, all := len(s.spec.Layers), len(s.spec.Layers)+len(s.spec.MTP)
		if mtpNames.Experts == s.names.Experts {
			each(s.names, 0, all)
		} else if each(s.names, 0, depth) {
			each(mtpNames, depth, all)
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
