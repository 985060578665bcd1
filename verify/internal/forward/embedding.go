package forward

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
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
	if p.Share.HasEmbedding() {
		p.embedInput()
	} else {
		p.seedStream()
	}
	p.predicted = p.stream
	if spec := p.spec(); len(spec.MTP) > 0 && (spec.Streams() > 1 || spec.MTP[0].SharesFinalNorm) {
		p.predicted = p.matrix(p.stream.Rows, spec.Hidden)
	}
}

// embedInput starts each side from its own embedding of the input, and compares the two.
func (p *pass) embedInput() {
	embeddings := lists.Map(p.sides, func(_ int, s *side) rankview.Weight {
		embedding, _ := s.outer(model.Embedding)
		return embedding
	})
	if p.stream = p.spread(p.embedded(embeddings, p.ids)); p.loader.Err() == nil {
		p.judge(p.outerInputs(model.Embedding), &p.result.Outer, p.distance(p.stream.RowRange(0, p.Tokens), p.own(p.stream)))
	}
}

// embedded returns the rows for some tokens from each side's embedding in turn.
func (p *pass) embedded(embeddings []rankview.Weight, ids []int) matrix {
	hidden := p.spec().Hidden
	rows := table{Values: make([]float32, len(embeddings)*p.Tokens*hidden), Cols: hidden}
	for i, embedding := range embeddings {
		for t := 0; t < len(ids) && p.loader.Err() == nil; t++ {
			row := embedding.Select(0, ids[t])
			if err := row.Read(tensor.Whole(row.Shape()), kernels.FloatBlock(rows.Row(i*p.Tokens+t), row.Shape())); err != nil {
				p.loader.Fail(err)
			}
			p.sides[i].scaleEmbedded(rows.Row(i*p.Tokens + t))
		}
	}
	return p.upload(rows)
}

// passEmbeddings brings both embeddings to the device only to be compared, so that one read serves all their replicas.
func (p *pass) passEmbeddings() step {
	stacks := slices.Concat(p.vocabularyRuns(model.Embedding)...)
	return func() {
		for _, st := range stacks {
			for _, piece := range st.pieces {
				p.loader.Use(piece, func(kernels.Weights) {})
			}
		}
	}
}
