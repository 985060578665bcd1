package forward

import (
	"fmt"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// A multi-token-prediction (MTP) layer runs after the head. It projects the next token's embedding and the
// normed stream, side by side, into a new stream, runs its blocks on that, and ends with a norm of its own.
// With hyper-connections it takes and passes on all streams, with no norm. One that shares the final norm
// takes the stream before that norm, and ends with it.

// depth counts the layers that run: all ordinary ones, and the MTP layers that every side can run.
func (o *Options) depth() int {
	spec := o.A.Model.Spec
	depth := len(spec.Layers)
	for ; depth < len(spec.Layers)+len(spec.MTP); depth++ {
		for _, s := range o.Subjects() {
			own := s.Model.Spec
			_, viewed := s.Ranks.(rankview.MTPRanks)
			if !viewed || depth >= len(own.Layers)+len(own.MTP) || !alike(*own.Layer(depth), *spec.Layer(depth)) ||
				o.Logits && layerObstacle(own.Layer(depth)) != nil {
				return depth
			}
		}
	}
	return depth
}

// aroundBlocks prepares what comes before and after the blocks of a layer, which is nothing but in an MTP layer.
func (p *pass) aroundBlocks(result *outcome.Layer) (before step, prepareAfter func() step) {
	layer := result.Layer
	if layer < len(p.spec().Layers) || !p.Logits {
		return func() {}, func() step { return func() {} }
	}
	embeddings := make([]rankview.Weight, len(p.sides))
	sides := lists.Map(p.sides, func(i int, s *side) block {
		s.where = fmt.Sprint("layer ", layer)
		view, err := s.Ranks.(rankview.MTPRanks).MTP(layer)
		if err != nil {
			s.failf("%w", err)
		}
		if len(view.Ranks) == 0 {
			view.Ranks = []rankview.Share{{}} // which then fails by the name of its first tensor
		}
		if s.spec.Layer(layer).SharesFinalNorm {
			_, view.Ranks[0][model.MTPFinalNorm] = s.outer(model.Head)
		}
		embeddings[i] = view.Embedding.Narrow(0, 0, p.vocabulary())
		s.fits(embeddings[i], model.Embedding, p.vocabulary(), s.spec.Hidden)
		return block{Block: rankview.Block{Block: model.Block{Norm: model.MTPFinalNorm}, Ranks: view.Ranks}, spec: s.spec, layer: layer}
	})
	var next matrix
	project := p.compared(result, sides, func(s *side, b block) computation { return s.mtpProjection(b, &next) }, block.projectionInputs)
	norm := p.compared(result, sides, (*side).norm, block.normInputs)
	before = func() {
		if layer == len(p.spec().Layers) && p.spec().Streams() == 1 && !p.spec().MTP[0].SharesFinalNorm {
			p.applyFinalNorm()
		}
		next = p.embedded(embeddings, p.idsAhead(layer-len(p.spec().Layers)+1))
		p.judge(lists.Map(sides, func(i int, b block) located {
			in := located{place: b.place("mtp embedding")}
			in.Add("", model.Embedding, embeddings[i])
			return in
		}), &result.Blocks, p.distance(next.RowRange(0, p.Tokens), p.own(next)))
		p.overwrite(p.stream, project, p.stream)
	}
	return before, func() step {
		collapse := p.collapse(&result.Blocks, func(i int, _ *side) connection {
			return connection{model.MTPCollapse(), sides[i].Ranks[0], sides[i].place(collapseName), true}
		})
		return func() { p.overwrite(p.predicted, norm, collapse(p.stream)) }
	}
}

// idsAhead returns for each position the token that comes n later in its sequence, or token 0 past the end.
func (p *pass) idsAhead(n int) []int {
	ids := make([]int, len(p.ids))
	for t := range ids {
		if t%p.length+n < p.length && t+n < len(ids) {
			ids[t] = p.ids[t+n]
		}
	}
	return ids
}

func (p *pass) applyFinalNorm() {
	for i, s := range p.sides {
		rows := p.stream.RowRange(i*p.Tokens, p.Tokens).Heads(1, s.spec.Hidden)
		p.RMSNorm(rows, rows, p.uploadRow(s.finalNorm()), float32(s.spec.NormEps))
	}
}

// overwrite makes dst what run computes from x, which may be dst.
func (p *pass) overwrite(dst matrix, run computation, x matrix) {
	defer p.scope()()
	result := p.matrix(dst.Rows, dst.Cols)
	run(result, x)
	p.Upload(dst, make([]float32, dst.Rows*dst.Cols))
	p.Add(dst, result, 1)
}

// mtpProjection reads the next tokens' embeddings from next when it runs.
func (s *side) mtpProjection(b block, next *matrix) computation {
	if s.spec.Streams() > 1 {
		return s.hyperProjection(b, next)
	}
	type share struct {
		embeddingNorm, hiddenNorm []float32
		projection                *stack
	}
	hidden, rows := s.spec.Hidden, 0
	ranks := lists.Map(b.Ranks, func(_ int, rank rankview.Share) share {
		rows += rank[model.MTPProjection].Len(0)
		return share{
			s.vector(rank[model.MTPEmbeddingNorm], model.MTPEmbeddingNorm, hidden), s.vector(rank[model.MTPHiddenNorm], model.MTPHiddenNorm, hidden),
			s.projection(rank, model.MTPProjection, "", rank[model.MTPProjection].Len(0), 2*hidden),
		}
	})
	if rows != hidden {
		s.failf("the ranks hold %d rows of the %s, want %d", rows, model.MTPProjection, hidden)
	}
	return func(dst, x matrix) {
		first := 0
		for _, rank := range ranks {
			end := s.scope()
			joined := s.matrix(x.Rows, 2*hidden)
			s.Add(joined.ColRange(0, hidden), s.normalised(next.RowRange(0, x.Rows), rank.embeddingNorm, s.spec.NormEps), 1)
			s.Add(joined.ColRange(hidden, hidden), s.normalised(x, rank.hiddenNorm, s.spec.NormEps), 1)
			rank.projection.addProduct(dst.ColRange(first, rank.projection.out), joined, matrix{})
			first += rank.projection.out
			end()
		}
	}
}

func (b block) projectionInputs() located {
	in := diagnose.Inputs{Settings: b.spec.NormEps}
	add := func(stage string, role model.Role) {
		in.AddShares(stage, role, b.spec.Shape(model.Param{Role: role, Layer: b.layer}), rankview.Copies(b.Ranks, role))
	}
	add(diagnose.StageNorm, model.MTPEmbeddingNorm)
	add(diagnose.StageNorm, model.MTPHiddenNorm)
	add("", model.MTPProjection)
	add("", model.MTPEmbeddingProjection)
	add("", model.MTPHiddenProjection)
	return located{b.place(string(model.MTPProjection)), in}
}

// mtpHead prepares the logits of the first MTP layer. The head has been judged already, so they are computed only
// for a recording, which has them for all but the last token of each sequence.
func (p *pass) mtpHead() step {
	expected := len(p.recordedIDs()) > 0 && p.Expect.MTPLogits.Cols > 0
	if !p.Logits || p.length < 2 || !expected && !p.Record {
		return func() {}
	}
	runs, predicted := p.vocabularyRuns(model.Head), p.length-1
	return func() {
		distances, vocabulary := make([]outcome.Distance, len(p.sides)), p.vocabulary()
		computed := table{Cols: vocabulary}
		if p.Record {
			computed.Values = make([]float32, p.Tokens/p.length*predicted*vocabulary)
			p.result.Recording.MTPLogits = computed
		}
		for n, heads := range runs {
			first := n * headRows
			for i, head := range heads {
				end := p.scope()
				logits := p.download(head.product(p.predicted.RowRange(i*p.Tokens, p.Tokens)))
				end()
				for row := range p.Tokens / p.length * predicted {
					got := logits.Row(row + row/predicted)
					if p.Record && i == 0 {
						copy(computed.Row(row)[first:], got)
					}
					if expected && first < p.Expect.MTPLogits.Cols {
						distances[i].Add(distanceOnHost(p.Expect.MTPLogits.Row(row)[first:], got))
					}
				}
			}
		}
		if expected {
			p.judgeRecorded(outcome.Finding{Check: outcome.Logits, Block: outcome.RecordedMTPLogits}, &p.result.Outer, distances, p.Limits.Logits)
		}
	}
}

func distanceOnHost(want, got []float32) (d outcome.Distance) {
	for i := range min(len(want), len(got)) {
		gap := float64(got[i] - want[i])
		d.Add(outcome.Distance{Gap: gap * gap, Norm: float64(want[i]) * float64(want[i])})
	}
	return d
}
