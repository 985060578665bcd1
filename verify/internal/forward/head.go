package forward

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// headRows is the number of logits that are held at once for each token.
const headRows = 16384

// logitDistances gathers the errors of the logits, a run of the vocabulary at a time.
type logitDistances struct {
	head, endToEnd outcome.Distance
	recorded       [2]outcome.Distance // for each side
}

// head prepares the final norm and the head.
func (p *pass) head() step {
	if !p.Logits {
		return func() {}
	}
	collapse := p.collapse(&p.result.Outer, func(_ int, s *side) connection { return s.finalCollapse() })
	vocabulary, runs := p.vocabulary(), p.vocabularyRuns(model.Head)
	norms := lists.Map(p.sides, func(_ int, s *side) []float32 { return s.finalNorm() })
	meters := lists.Map(p.sides, func(_ int, s *side) *paddingMeter { return p.paddingMeter(s) })
	return func() {
		defer p.scope()()
		stream := collapse(p.stream)
		inputs := lists.Map(p.sides, func(i int, s *side) matrix {
			return p.normalised(stream.RowRange(0, p.Tokens*(i+1)), norms[i], s.spec.NormEps)
		})
		if p.result.Recording != nil {
			p.result.Recording.Logits = table{Values: make([]float32, p.Tokens*vocabulary), Cols: vocabulary}
		}
		var d logitDistances
		for n, stacks := range runs {
			end := p.scope()
			p.measureLogits(&d, n*headRows, lists.Map(stacks, func(i int, head *stack) matrix {
				logits := p.sides[i].capped(head.product(inputs[i]))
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
		p.judge(p.outerInputs(model.Head), &p.result.Outer, d.head)
		p.judgeLogits(d)
	}
}

func (s *side) finalNorm() []float32 {
	_, norm := s.outer(model.Head)
	return s.vector(norm, model.FinalNorm, s.spec.Hidden)
}

// vocabularyRuns queues the sides' heads or embeddings, in runs of headRows.
func (p *pass) vocabularyRuns(role model.Role) (runs [][]*stack) {
	matrices := lists.Map(p.sides, func(_ int, s *side) rankview.Weight {
		w, _ := s.outer(role)
		return w
	})
	for first := 0; first < p.vocabulary(); first += headRows {
		rows := min(headRows, p.vocabulary()-first)
		runs = append(runs, lists.Map(p.sides, func(i int, s *side) *stack {
			return s.linear(matrices[i].Narrow(0, first, rows), rankview.Weight{}, role, rows, s.spec.Hidden)
		}))
	}
	return runs
}

// measureLogits takes in each side's logits for the tokens of the vocabulary from first on.
func (p *pass) measureLogits(d *logitDistances, first int, logits []matrix) {
	a, b := logits[0], logits[len(logits)-1]
	d.head.Add(p.distance(a, b))
	d.endToEnd.Add(p.distance(a, p.own(b)))
	if p.result.Recording != nil {
		computed := p.download(a)
		for t := range p.Tokens {
			copy(p.result.Recording.Logits.Row(t)[first:], computed.Row(t))
		}
	}
	if p.Expect == nil || first >= p.Expect.Logits.Cols {
		return
	}
	recorded := table{Cols: min(a.Cols, p.Expect.Logits.Cols-first)}
	for t := range p.Tokens {
		recorded.Values = append(recorded.Values, p.Expect.Logits.Row(t)[first:][:recorded.Cols]...)
	}
	want := p.upload(recorded)
	for i, got := range logits {
		// Where A follows the recorded stream, B's logits for A's input do too.
		if len(p.Expect.Streams) == 0 {
			got = p.own(got)
		}
		d.recorded[i].Add(p.distance(want, got.ColRange(0, recorded.Cols)))
	}
}

func (p *pass) judgeLogits(d logitDistances) {
	place := outcome.Finding{Check: outcome.Logits, Block: outcome.Logits}
	if p.B != nil {
		err := d.endToEnd.Relative()
		p.result.Outer = append(p.result.Outer, outcome.Block{Name: outcome.Logits, Error: err, Tolerance: p.Limits.Logits, OK: p.judgeDrift(place, err)})
		if _, ok := rankview.CommonVocabulary(p.spec(), p.last().spec); !ok {
			p.Log.Add(place.Saying("%s has %d tokens, want %d", p.B.Name, p.last().spec.Vocab, p.spec().Vocab))
		}
	}
	if p.Expect == nil || len(p.Expect.IDs) == 0 {
		return
	}
	place.Block = outcome.RecordedLogits
	p.judgeRecorded(place, &p.result.Outer, d.recorded[:len(p.sides)], p.Limits.Logits)
	for _, s := range p.sides {
		if cols := p.Expect.Logits.Cols; s.spec.Vocab != cols && !s.spec.VocabPadded {
			p.Log.Add(place.Saying("%s has %d tokens, and the recording %d", s.Name, s.spec.Vocab, cols))
		}
	}
}
