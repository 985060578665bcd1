package forward

import (
	"slices"

	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// A pass through a share of the layers has neither the activations of the layers before it, nor logits at its end.
// Blocks are judged on a common input anyway. The drift over the share's own layers stands in for the logits' error.

// seedStream starts both sides from the same normal numbers. Each of several streams gets its own, so that
// a hyper-connection which confuses them shows.
func (p *pass) seedStream() {
	spec := p.spec()
	noise := p.normal(0, p.Tokens*spec.Streams()).Values
	p.stream = p.upload(table{Values: slices.Repeat(noise, len(p.sides)), Cols: spec.Streams() * spec.Hidden})
}

// judgeShareEnd takes the place of the head in a share that has none.
func (p *pass) judgeShareEnd() {
	layers := p.result.Layers
	if len(layers) == 0 || layers[len(layers)-1].Drift == nil {
		return
	}
	last := layers[len(layers)-1]
	ok := p.judgeDrift(outcome.Finding{Check: outcome.Logits, Layer: &last.Layer, Block: outcome.Drift}, *last.Drift)
	p.result.Outer = append(p.result.Outer, outcome.Block{Name: outcome.Drift, Error: *last.Drift, Tolerance: p.Limits.Logits, OK: ok})
}
