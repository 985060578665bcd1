package model

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Copies is what is known of the Hugging Face tensors that usually repeat the embedding or the head:
// the head of a tied model, and two in each multi-token-prediction (MTP) layer. They go by their
// published names. A tied head that differs unties the model; an MTP layer's that differs is carried.
type Copies struct {
	// Absent names the MTP layers' copies that the source does not store. They are not written either.
	Absent []string
	// Unproved holds those that are stored and not known to differ. Until ProveCopies has compared
	// them, writing the model could lose one.
	Unproved shard.Values
}

// Copies returns the tensors that usually repeat the embedding or the head, a tied head first.
func (n Names) Copies(spec *Spec) []Tensor {
	var copies []Tensor
	if spec.Tied {
		copies = append(copies, n.tiedHead(spec))
	}
	for i := range spec.MTP {
		copies = append(copies, n.mtpCopies(spec, len(spec.Layers)+i)...)
	}
	return copies
}

func (n Names) tiedHead(spec *Spec) Tensor {
	return Tensor{Name: n.Of(spec, Param{Role: Head}), Param: Param{Role: Embedding}, Presence: TiedCopy, spec: spec}
}

func (n Names) mtpCopies(spec *Spec, layer int) []Tensor {
	if n = n.For(spec); n.MTP.NoCopies {
		return nil
	}
	head := Param{Role: Head}
	if spec.Tied {
		head.Role = Embedding
	}
	return []Tensor{
		{Name: n.Layer(layer) + "embed_tokens.weight", Param: Param{Role: Embedding}, Presence: Copy, spec: spec},
		{Name: n.Layer(layer) + "shared_head.head.weight", Param: head, Presence: Copy, spec: spec},
	}
}

// names returns the names of the model's family, or the usual ones if it has none.
func (m *Model) names() (names Names) {
	if config, err := ConfigFor(m.Spec, m.Config); err == nil {
		names, _ = config.Names() // ConfigFor has found the family
	}
	return names
}

func (m *Model) copies() []Tensor {
	if m.Spec == nil || !m.Spec.Tied && len(m.Spec.MTP) == 0 {
		return nil
	}
	return m.names().Copies(m.Spec)
}

// OwnCopies names the embeddings and heads of MTP layers that are not the main model's.
func (m *Model) OwnCopies() (own []string) {
	if len(m.Carried) == 0 {
		return nil
	}
	for _, t := range m.copies() {
		if m.owns(t) {
			own = append(own, t.Name)
		}
	}
	return own
}

// owns reports whether a tensor, quantised or not, is carried in place of a copy.
func (m *Model) owns(t Tensor) bool {
	return m.Values[t.Name] != nil || slices.ContainsFunc(schemes.All().Parts(), func(part schemes.Part) bool { return m.Values[part.Name(t.Name)] != nil })
}

// WithCopiesLike returns the model with its MTP layers' embeddings and heads spelt out wherever other
// has its own, so that the two can be compared value by value.
func (m *Model) WithCopiesLike(other *Model) *Model {
	own := other.OwnCopies()
	for _, t := range m.copies() {
		if original := m.value(t.Param, ""); original != nil && m.Values[t.Name] == nil && slices.Contains(own, t.Name) {
			m = m.clone()
			m.Values[t.Name], m.Carried = original, append(m.Carried, t.Name)
		}
	}
	return m
}

// SampleCopies returns the model with the copies set apart that differ in a few sampled rows, and a
// warning for each. It reads little. The others stay unproved.
func (m *Model) SampleCopies() (*Model, []string, error) {
	return m.separate(func(a, b shard.Value) (bool, error) {
		const samples = 8
		whole := tensor.Whole(a.Shape())
		for i := range samples {
			d, err := shard.Compare(a, b, whole.With(0, i*(whole.Size[0]-1)/(samples-1), 1))
			if err != nil || d.Count > 0 {
				return true, err
			}
		}
		return false, nil
	})
}

// ProveCopies is SampleCopies by every element, on jobs goroutines or one for each core. It leaves
// nothing unproved.
func (m *Model) ProveCopies(ctx context.Context, jobs int) (*Model, []string, error) {
	if len(m.Copies.Unproved) == 0 {
		return m, nil, nil
	}
	proved, warnings, err := m.separate(func(a, b shard.Value) (bool, error) { return differAnywhere(ctx, a, b, jobs) })
	if err == nil {
		proved.Copies.Unproved = nil
	}
	return proved, warnings, err
}

var errDiffer = errors.New("the matrices differ")

func differAnywhere(ctx context.Context, a, b shard.Value, jobs int) (bool, error) {
	const bandRows = 1024
	whole := tensor.Whole(a.Shape())
	rows := whole.Size[0]
	err := workers.Each(ctx, cmp.Or(jobs, cores.Count()), arith.CeilDiv(rows, bandRows), func(band int) error {
		d, err := shard.Compare(a, b, whole.With(0, band*bandRows, min(bandRows, rows-band*bandRows)))
		if err == nil && d.Count > 0 {
			return errDiffer
		}
		return err
	})
	if errors.Is(err, errDiffer) {
		return true, nil
	}
	return false, err
}

// separate gives each unproved copy that differs from its original a place of its own.
func (m *Model) separate(differ func(a, b shard.Value) (bool, error)) (_ *Model, warnings []string, err error) {
	if len(m.Copies.Unproved) == 0 {
		return m, nil, nil
	}
	m = m.clone()
	m.Copies.Unproved = maps.Clone(m.Copies.Unproved)
	copies := m.copies()
	for len(copies) > 0 {
		t := copies[0]
		copies = copies[1:]
		stored, original := m.Copies.Unproved[t.Name], m.value(t.Param, "")
		if stored == nil {
			continue
		}
		if original != nil && stored.Shape().Equal(original.Shape()) {
			if differs, err := differ(original, stored); err != nil {
				return nil, nil, fmt.Errorf("%s: %w", t.Name, err)
			} else if !differs {
				continue
			}
		}
		delete(m.Copies.Unproved, t.Name)
		if t.Presence == Copy {
			m.Values[t.Name], m.Carried = stored, append(m.Carried, t.Name)
			warnings = append(warnings, fmt.Sprintf("%s is no copy of the main model's %s: it is the MTP layer's own, and is carried", t.Name, t.Param.Role))
			continue
		}
		if err := m.untie(stored); err != nil {
			return nil, nil, fmt.Errorf("%s: %w", t.Name, err)
		}
		copies = m.copies() // the MTP layers' heads must now repeat this head, not the embedding
		warnings = append(warnings, fmt.Sprintf(
			"the config says tie_word_embeddings, but %s differs from the embedding; as in transformers the head is kept, and the model is untied", t.Name))
	}
	return m, warnings, nil
}

func (m *Model) untie(head shard.Value) error {
	spec := m.Spec.Clone()
	spec.Tied = false
	if want := spec.Shape(Param{Role: Head}); !head.Shape().Equal(want) {
		return fmt.Errorf("shape %v, want %v", head.Shape(), want)
	}
	m.Values[Param{Role: Head}.String()] = head
	return m.reshape(spec)
}

// writes reports whether a tensor of the architecture is written from the model's parameters.
func (m *Model) writes(t Tensor) bool {
	if t.Presence == Copy {
		return !m.owns(t) && !slices.Contains(m.Copies.Absent, t.Name)
	}
	return t.Presence != TiedCopy
}
