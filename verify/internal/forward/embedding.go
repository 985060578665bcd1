package forward

import (
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// outer returns the embedding or the head without its padding, and the final norm.
func (s *side) outer(role model.Role) (matrix, norm rankview.Weight) {
	s.where = string(role)
	view, err := s.Ranks.Outer()
	if err != nil {
		s.failf("%w", err)
	}
	matrix = view.Matrix(role).Narrow(0, 0, s.spec.Vocab)
	s.fits(matrix, role, s.spec.Vocab, s.spec.Hidden)
	return matrix, view.Norm
}

// outerInputs returns each side's embedding or head, over the vocabulary that both have.
func (p *pass) outerInputs(role model.Role) []located {
	return lists.Map(p.sides, func(_ int, s *side) located {
		matrix, norm := s.outer(role)
		in := located{place: outcome.Finding{Check: outcome.Logits, Block: string(role)}}
		if role == model.Head {
			in.Settings = s.spec.NormEps
			in.Add(diagnose.StageNorm, model.FinalNorm, norm)
		}
		in.Add("", role, matrix.Narrow(0, 0, p.vocabulary()))
		return in
	})
}

// embed starts the stream.
func (p *pass) embed() {
	if !p.Logits {
		p.stream = p.upload(p.normal(0, p.Tokens))
		return
	}
	hidden := p.spec().Hidden
	p.stream = p.matrix(p.Tokens*len(p.sides), hidden)
	for i, s := range p.sides {
		embedding, _ := s.outer(model.Embedding)
		rows := table{Values: make([]float32, p.Tokens*hidden), Cols: hidden}
		for t, id := range p.ids {
			if p.loader.Err() != nil {
				return
			}
			row := embedding.Select(0, id)
			if err := row.Read(tensor.Whole(row.Shape()), kernels.FloatBlock(rows.Row(t), row.Shape())); err != nil {
				p.loader.Fail(err)
			}
		}
		p.Upload(p.stream.RowRange(i*p.Tokens, p.Tokens), rows.Values)
	}
	d := p.distance(p.stream.RowRange(0, p.Tokens), p.own(p.stream))
	p.judge(p.outerInputs(model.Embedding), &p.result.Outer, d)
}
