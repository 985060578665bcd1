package model

import (
	"errors"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/shard"
)

// Untied returns the model with a head of its own, equal to the embedding. One that has such a head is returned as it is.
func (m *Model) Untied() (*Model, error) {
	if m.Spec == nil {
		if slices.ContainsFunc(m.Carried, func(name string) bool { return strings.HasSuffix(name, "head.weight") }) {
			return m, nil
		}
		return nil, errors.New("the model has no lm_head, and only in a known family can the head be parted from the embedding")
	}
	if !m.Spec.Tied {
		return m, nil
	}
	untied, spec := m.clone(), m.Spec.Clone()
	spec.Tied, untied.Values[Param{Role: Head}.String()] = false, m.value(Param{Role: Embedding}, "")
	if rows := m.Padding[Embedding]; rows != nil {
		untied.Padding = map[Role]shard.Value{Embedding: rows, Head: rows}
	}
	return untied, untied.reshape(spec)
}
