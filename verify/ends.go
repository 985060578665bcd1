package verify

import (
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// headRows is the number of logits that are held at once for each token.
const headRows = 16384

// outer returns the embedding or the head with its shards joined, and with its padding cut off.
func (s *side) outer(role model.Role) (matrix, norm Weight) {
	s.where = string(role)
	view, err := s.Ranks.Outer()
	if err != nil {
		s.failf("%w", err)
	}
	matrix = view.joined(role).Narrow(0, 0, s.spec.Vocab)
	s.fits(matrix, role, s.spec.Vocab, s.spec.Hidden)
	return matrix, view.Norm
}

func (o Outer) joined(role model.Role) Weight {
	if role == model.Head {
		return Join(0, o.Head...)
	}
	return Join(0, o.Embedding...)
}

func (s *side) outerSuspect(role model.Role, vocabulary int) suspect {
	matrix, norm := s.outer(role)
	rows := part{role, "", matrix.Narrow(0, 0, vocabulary)}
	if role == model.Embedding {
		return suspect{parts: []part{rows}}
	}
	return suspect{parts: []part{{model.FinalNorm, stageNorm, norm}, rows}, settings: s.spec.NormEps}
}

// embed starts the stream.
func (p *pass) embed() {
	if !p.whole {
		p.stream = p.upload(p.normal(0, p.tokens))
		return
	}
	hidden := p.spec().Hidden
	p.stream = p.matrix(p.tokens*len(p.sides), hidden)
	suspects := make([]suspect, len(p.sides))
	for i, s := range p.sides {
		embedding, _ := s.outer(model.Embedding)
		suspects[i] = s.outerSuspect(model.Embedding, p.vocabulary())
		rows := table{make([]float32, p.tokens*hidden), hidden}
		for t, id := range p.ids {
			if p.loader.err() != nil {
				return
			}
			row := embedding.Select(0, id)
			if err := row.Read(tensor.Whole(row.shape), kernels.FloatBlock(rows.row(t), row.shape)); err != nil {
				p.loader.fail(err)
			}
		}
		p.Upload(p.stream.RowRange(i*p.tokens, p.tokens), rows.values)
	}
	d := p.distance(p.stream.RowRange(0, p.tokens), p.own(p.stream))
	p.judge(Finding{Check: CheckLogits, Block: blockEmbedding}, &p.forward.Outer, d, suspects)
}

// logitDistances gathers the errors of the logits, a run of the vocabulary at a time.
type logitDistances struct {
	head, endToEnd distance
	recorded       [2]distance // for each side
}

// head prepares the final norm and the head.
func (p *pass) head() step {
	if !p.whole {
		return func() {}
	}
	vocabulary, hidden := p.vocabulary(), p.spec().Hidden
	heads, norms, suspects := make([]Weight, len(p.sides)), make([][]float32, len(p.sides)), make([]suspect, len(p.sides))
	for i, s := range p.sides {
		head, norm := s.outer(model.Head)
		heads[i], norms[i] = head.Narrow(0, 0, vocabulary), s.vector(norm, model.FinalNorm, hidden)
		suspects[i] = s.outerSuspect(model.Head, vocabulary)
	}
	var runs [][]*stack
	for first := 0; first < vocabulary; first += headRows {
		rows := min(headRows, vocabulary-first)
		runs = append(runs, each(p.sides, func(i int, s *side) *stack {
			return s.linear(heads[i].Narrow(0, first, rows), Weight{}, model.Head, rows, hidden)
		}))
	}
	meters := each(p.sides, func(_ int, s *side) *paddingMeter { return p.paddingMeter(s) })
	return func() {
		defer p.scope()()
		inputs := each(p.sides, func(i int, s *side) matrix {
			return p.normalised(p.stream.RowRange(0, p.tokens*(i+1)), norms[i], s.spec.NormEps)
		})
		if p.dump != nil {
			p.dump.logits = table{make([]float32, p.tokens*vocabulary), vocabulary}
		}
		var d logitDistances
		for n, stacks := range runs {
			end := p.scope()
			p.measureLogits(&d, n*headRows, each(stacks, func(i int, head *stack) matrix {
				logits := head.product(inputs[i])
				if meters[i] != nil {
					meters[i].add(logits)
				}
				return logits
			}))
			end()
		}
		for i, meter := range meters {
			if meter != nil {
				p.judgePadding(meter, inputs[i])
			}
		}
		p.judge(Finding{Check: CheckLogits, Block: blockHead}, &p.forward.Outer, d.head, suspects)
		p.judgeLogits(d)
	}
}

// measureLogits takes in each side's logits for the tokens of the vocabulary from first on.
func (p *pass) measureLogits(d *logitDistances, first int, logits []matrix) {
	a, b := logits[0], logits[len(logits)-1]
	d.head.add(p.distance(a, b))
	d.endToEnd.add(p.distance(a, p.own(b)))
	if p.dump != nil {
		computed := p.download(a)
		for t := range p.tokens {
			copy(p.dump.logits.row(t)[first:], computed.row(t))
		}
	}
	if p.expect == nil || first >= p.expect.logits.cols {
		return
	}
	recorded := table{cols: min(a.Cols, p.expect.logits.cols-first)}
	for t := range p.tokens {
		recorded.values = append(recorded.values, p.expect.logits.row(t)[first:][:recorded.cols]...)
	}
	want := p.upload(recorded)
	for i, got := range logits {
		// Where A follows the recorded stream, B's logits for A's input do too.
		if len(p.expect.streams) == 0 {
			got = p.own(got)
		}
		d.recorded[i].add(p.distance(want, got.ColRange(0, recorded.cols)))
	}
}

func (p *pass) judgeLogits(d logitDistances) {
	place := Finding{Check: CheckLogits, Block: blockLogits}
	if p.b != nil {
		err := d.endToEnd.error()
		p.forward.Outer = append(p.forward.Outer, Block{blockLogits, err, p.limits.logits, p.judgeDrift(err)})
		if _, ok := commonVocabulary(p.spec(), p.last().spec); !ok {
			p.report.add(place.saying("%s has %d tokens, want %d", p.b.Name, p.last().spec.Vocab, p.spec().Vocab))
		}
	}
	if p.expect == nil || len(p.expect.ids) == 0 {
		return
	}
	place.Block = blockRecordedLogits
	p.judgeRecorded(place, &p.forward.Outer, d.recorded[:len(p.sides)], p.limits.logits)
	for _, s := range p.sides {
		if cols := p.expect.logits.cols; s.spec.Vocab != cols && !s.spec.VocabPadded {
			p.report.add(place.saying("%s has %d tokens, and the recording %d", s.Name, s.spec.Vocab, cols))
		}
	}
}

// judgeRecorded judges each side's distance from the recording, and records the worse.
func (p *pass) judgeRecorded(place Finding, results *[]Block, distances []distance, tolerance float64) {
	var worst Measure
	for i, d := range distances {
		worst = max(worst, d.error())
		if !d.error().within(tolerance) && !p.broken {
			p.report.add(place.saying("%s against %s: %s", p.sides[i].Name, p.Expect, differsBy(d.error(), tolerance)))
		}
	}
	*results = append(*results, Block{place.Block, worst, tolerance, worst.within(tolerance)})
}
