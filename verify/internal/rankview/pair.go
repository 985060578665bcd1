package rankview

import (
	"github.com/moeckpt/moeckpt/model"
)

// Pair is the subjects of a run. B is nil if A is checked alone.
type Pair struct{ A, B *Subject }

// Subjects lists A, and B if there is one.
func (p Pair) Subjects() []*Subject {
	if p.B == nil {
		return []*Subject{p.A}
	}
	return []*Subject{p.A, p.B}
}

// TokenRows returns how many of a subject's rows are tokens. Where its own Spec cannot tell, the other's may.
func (p Pair) TokenRows(s *Subject) int {
	rows := s.Model.Spec.Vocab
	for _, other := range p.Subjects() {
		if s.Model.Spec.VocabPadded && other.Model.Spec != nil {
			rows = min(rows, other.Model.Spec.Vocab)
		}
	}
	return rows
}

// PaddingRows returns the stored rows that follow the tokens in the embedding or the head. It has none if
// the ranks cannot be read, which the logits check reports.
func (p Pair) PaddingRows(s *Subject, role model.Role) Weight {
	if s.Ranks == nil || s.Model.Spec == nil {
		return Weight{}
	}
	view, err := s.Ranks.Outer()
	if err != nil {
		return Weight{}
	}
	stored, tokens := view.Matrix(role), p.TokenRows(s)
	if stored.Len(0) <= tokens || stored.Len(1) != s.Model.Spec.Hidden {
		return Weight{}
	}
	return stored.Narrow(0, tokens, stored.Len(0)-tokens)
}

// CommonVocabulary returns the rows that two vocabularies share, and whether any others may be padding.
func CommonVocabulary(a, b *model.Spec) (rows int, ok bool) {
	if a.Vocab < b.Vocab {
		a, b = b, a
	}
	return b.Vocab, a.Vocab == b.Vocab || a.VocabPadded
}

// ZeroExperts returns the most that a layer has.
func ZeroExperts(spec *model.Spec) (most int) {
	for _, layer := range spec.Layers {
		most = max(most, layer.MoE.ZeroExperts)
	}
	return most
}
