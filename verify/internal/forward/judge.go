package forward

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// maxDiagnoses bounds the failures whose weights are read again. A fault that is in every layer is
// the same in every layer.
const maxDiagnoses = 32

// compared prepares each side's block, and returns a computation that runs and judges them. Its dst may be its x.
func (p *pass) compared(result *outcome.Layer, sides []block, prepare func(*side, block) computation, inputsOf func(block) located) computation {
	runs := lists.Map(sides, func(i int, b block) computation { return prepare(p.sides[i], b) })
	return p.judged(&result.Blocks, runs, lists.Map(sides, func(_ int, b block) located { return inputsOf(b) }))
}

// judged returns a computation that runs each side's, and judges them.
func (p *pass) judged(results *[]outcome.Block, runs []computation, inputs []located) computation {
	return func(dst, x matrix) {
		defer p.scope()()
		outputs := lists.Map(runs, func(i int, run computation) matrix {
			input := x.RowRange(0, p.Tokens*(i+1))
			output := p.matrix(input.Rows, dst.Cols)
			run(output, input)
			return output
		})
		p.judge(inputs, results, p.distance(outputs[0], outputs[len(outputs)-1]))
		p.addOutputs(dst, outputs)
	}
}

// addOutputs adds A's output to A's rows of dst, and what B made of its own input to the rest.
func (p *pass) addOutputs(dst matrix, outputs []matrix) {
	for i := range dst.Rows / p.Tokens {
		p.Add(dst.RowRange(i*p.Tokens, p.Tokens), p.own(outputs[i]), 1)
	}
}

// own returns the last rows, which a side computed from its own activations.
func (p *pass) own(m matrix) matrix { return m.RowRange(m.Rows-p.Tokens, p.Tokens) }

// judge records a block's error, and reports and diagnoses a failure.
func (p *pass) judge(inputs []located, results *[]outcome.Block, d outcome.Distance) {
	ok := d.Relative().Within(p.Limits.Block)
	if p.B != nil || !ok {
		*results = append(*results, outcome.Block{Name: inputs[0].place.Block, Error: d.Relative(), Tolerance: p.Limits.Block, OK: ok})
	}
	if !ok {
		p.fail(inputs[0].place, d, inputs)
	}
}

// fail reports a block whose error is too large. Once A is not finite, nothing after it can be judged.
func (p *pass) fail(place outcome.Finding, d outcome.Distance, inputs []located) {
	switch {
	case p.broken:
		return
	case !outcome.Measure(d.Norm).Finite():
		place = place.Saying("NaN or infinity in %s", p.A.Name)
		place.NotFinite, p.broken = true, true
	case !outcome.Measure(d.Gap).Finite():
		place = place.Saying("NaN or infinity in %s", p.B.Name)
	default:
		place.Message = outcome.Exceeds(d.Relative(), p.Limits.Block)
	}
	p.Log.Add(p.diagnose(place, inputs))
}

func (p *pass) diagnose(f outcome.Finding, inputs []located) outcome.Finding {
	if p.diagnoses++; p.diagnoses > maxDiagnoses && !f.NotFinite || p.loader.Err() != nil {
		return f
	}
	return diagnose.Locate(f, inputs[0].Inputs, inputs[len(inputs)-1].Inputs)
}

// judgeRecorded judges each side's distance from the recording, and records the worse.
func (p *pass) judgeRecorded(place outcome.Finding, results *[]outcome.Block, distances []outcome.Distance, tolerance float64) {
	var worst outcome.Measure
	for i, d := range distances {
		worst = max(worst, d.Relative())
		if !d.Relative().Within(tolerance) && !p.broken {
			p.Log.Add(place.Saying("%s against %s: %s", p.sides[i].Name, p.Expect.Path, outcome.Exceeds(d.Relative(), tolerance)))
		}
	}
	*results = append(*results, outcome.Block{Name: place.Block, Error: worst, Tolerance: tolerance, OK: worst.Within(tolerance)})
}
