// Package share divides a model between processes that each verify a run of its layers.
package share

import (
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/model"
)

// A Share is one of several runs of a model, of about equal size. They follow the order of the forward pass:
// the embedding, the layers, the head, the MTP layers, and then the tensors outside the architecture.
// A nil Share is the whole model.
//
// Stagings keep the reports of shares, so a change to the division needs a new version of that record in shard/run.
type Share struct {
	index, count int
	// units has the unit of each name that the model knows, and layers that of each layer.
	units           map[string]*unit
	layers          []*unit
	embedding, head *unit
	others          []*unit
}

// A unit is never divided.
type unit struct {
	elements int64
	owner    int
}

// Of returns share index of count. It depends on the model's architecture and names alone.
func Of(m *model.Model, index, count int) *Share {
	s := &Share{index: index, count: count, units: map[string]*unit{}}
	var order []*unit
	names := m.Carried
	if m.Spec == nil {
		names = slices.Sorted(maps.Keys(m.Values))
	} else {
		order = s.addArchitecture(m.Spec)
	}
	for _, name := range names {
		if value := m.Values[name]; value != nil {
			s.units[name] = &unit{elements: int64(value.Shape().Elements())}
			s.others = append(s.others, s.units[name])
		}
	}
	deal(append(order, s.others...), count)
	return s
}

// addArchitecture returns the units of the parameters, in order.
func (s *Share) addArchitecture(spec *model.Spec) []*unit {
	s.embedding, s.head = new(unit), new(unit)
	for i := range len(spec.Layers) + len(spec.MTP) {
		if spec.Layer(i).Attention.Indexer.Shared { // It attends to the keys that the layer before chose.
			s.layers = append(s.layers, s.layers[i-1])
		} else {
			s.layers = append(s.layers, new(unit))
		}
	}
	ofHead := append(model.Collapse().All(), model.FinalNorm, model.Head)
	for param := range spec.Params() {
		u := s.embedding
		if slices.Contains(ofHead, param.Role) {
			u = s.head
		} else if param.Role != model.Embedding {
			u = s.layers[param.Layer]
		}
		s.units[param.String()] = u
		u.elements += int64(spec.Shape(param).Elements())
	}
	if spec.Tied {
		s.head.elements += s.embedding.elements
	}
	s.units[model.PaddingName(model.Embedding)], s.units[model.PaddingName(model.Head)] = s.embedding, s.head
	depth := len(spec.Layers)
	return slices.Compact(slices.Concat([]*unit{s.embedding}, s.layers[:depth], []*unit{s.head}, s.layers[depth:]))
}

// deal cuts the whole into equal lengths, and gives each unit to the share in which its middle lies.
func deal(units []*unit, count int) {
	var total, before float64
	for _, u := range units {
		total += float64(u.elements)
	}
	for _, u := range units {
		middle := before + float64(u.elements)/2
		u.owner = min(int(middle*float64(count)/max(total, 1)), count-1)
		before += float64(u.elements)
	}
}

// Has reports whether a tensor or a counter belongs to the share. Any name belongs to exactly one, even if
// only the other checkpoint has it.
func (s *Share) Has(name string) bool {
	if s == nil {
		return true
	} else if u := s.units[name]; u != nil {
		return s.owns(u)
	}
	return int64(crc32.ChecksumIEEE([]byte(name)))%int64(s.count) == int64(s.index)
}

// HasLayer reports whether a layer, MTP or not, belongs to the share.
func (s *Share) HasLayer(i int) bool { return s == nil || s.owns(s.layers[i]) }

// HasEmbedding reports whether the share begins where the model does.
func (s *Share) HasEmbedding() bool { return s == nil || s.owns(s.embedding) }

// HasHead reports whether the share has the head and the final norm.
func (s *Share) HasHead() bool { return s == nil || s.owns(s.head) }

func (s *Share) owns(u *unit) bool { return u != nil && u.owner == s.index }

// Slice returns the share's run of a list whose elements cost about the same.
func Slice[T any](s *Share, list []T) []T {
	if s == nil {
		return list
	}
	return list[s.index*len(list)/s.count : (s.index+1)*len(list)/s.count]
}

// String says what the share has, as in "the embedding, layers 0 to 14".
func (s *Share) String() string {
	var words []string
	if s.HasEmbedding() {
		words = append(words, "the embedding")
	}
	if first, n := slices.IndexFunc(s.layers, s.owns), s.owned(s.layers); n == 1 {
		words = append(words, fmt.Sprint("layer ", first))
	} else if n > 1 {
		words = append(words, fmt.Sprintf("layers %d to %d", first, first+n-1))
	}
	if s.HasHead() {
		words = append(words, "the head")
	}
	if n := s.owned(s.others); n > 0 && s.layers != nil {
		words = append(words, display.Count(n, "carried tensor"))
	} else if n > 0 {
		words = append(words, display.Count(n, "tensor"))
	}
	if words == nil {
		return "no layer"
	}
	return strings.Join(words, ", ")
}

func (s *Share) owned(units []*unit) (n int) {
	for _, u := range units {
		if s.owns(u) {
			n++
		}
	}
	return n
}
