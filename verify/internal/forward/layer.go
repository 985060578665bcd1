package forward

import (
	"fmt"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// joins has the ways in which a layer's blocks read and write the residual stream. Each must run them in order.
var joins = map[model.Join]func(p *pass, blocks []prepared){
	model.JoinPlain: func(p *pass, blocks []prepared) {
		for _, b := range blocks {
			b.run(p.stream, p.normed(b, p.stream))
		}
	},
	model.JoinShortcut: func(p *pass, blocks []prepared) {
		var shortcut matrix
		for _, b := range blocks[:len(blocks)-1] {
			x := p.normed(b, p.stream)
			if shortcut.Absent() && !b.IsMixer() {
				shortcut = x
			}
			b.run(p.stream, x)
		}
		blocks[len(blocks)-1].run(p.stream, shortcut)
	},
}

// prepared is a block of both sides, ready to be run and judged. A mixer has no norm apart.
type prepared struct {
	model.Block
	norm, run computation
	// hyper gives the coefficients of the block's hyper-connection, if it has one.
	hyper computation
	// finish adds the block's output to the stream in a layer with sandwich norms.
	finish computation
}

func (p *pass) normed(b prepared, x matrix) matrix {
	if b.norm == nil {
		return x
	}
	normed := p.matrix(x.Rows, x.Cols)
	b.norm(normed, x)
	return normed
}

// layer prepares a layer's blocks, or without the logits check only its MoE block.
func (p *pass) layer(i int) step {
	spec := p.spec().Layer(i)
	if !p.Logits && spec.MoE.Experts == 0 {
		return func() {}
	}
	result := &outcome.Layer{Layer: i}
	before, prepareAfter := p.aroundBlocks(result)
	layers := lists.Map(p.sides, func(_ int, s *side) []block { return s.blocks(i) })
	var blocks []prepared
	for n, b := range spec.Blocks() {
		if p.loader.Err() == nil && (p.Logits || b.Kind == model.MoEBlock) {
			blocks = append(blocks, p.prepare(result, lists.Map(layers, func(_ int, layer []block) block { return layer[n] })))
		}
	}
	after := prepareAfter()
	return func() {
		defer p.scope()()
		if p.Logits {
			before()
			joins[spec.Join()](p, blocks)
			if p.B != nil {
				result.Drift = new(p.distance(p.stream.RowRange(0, p.Tokens), p.own(p.stream)).Relative())
			}
			p.followRecordedStream(result)
			after()
		} else {
			blocks[0].run(p.matrix(p.Tokens, p.spec().Hidden), p.stream)
		}
		p.result.Layers = append(p.result.Layers, *result)
		p.result.Routing.Add(result.Routing)
	}
}

// blocks returns nothing after a failure.
func (s *side) blocks(layer int) []block {
	s.where = fmt.Sprint("layer ", layer)
	views, err := s.Ranks.Layer(layer)
	if err != nil {
		s.failf("%w", err)
	}
	return lists.Map(views, func(_ int, view rankview.Block) block { return block{Block: view, spec: s.spec, layer: layer} })
}

// prepare takes the same block of each side.
func (p *pass) prepare(result *outcome.Layer, sides []block) prepared {
	b, k := prepared{Block: sides[0].Block.Block}, kinds[sides[0].Kind]
	for i, s := range p.sides {
		if len(sides[i].Ranks) == 0 {
			s.failf("no rank holds the %s", sides[i].name())
			return b
		}
	}
	if p.Logits && p.spec().Streams() > 1 {
		b.hyper = p.connect(&result.Blocks, lists.Map(sides, func(_ int, b block) connection { return b.connection() }))
	}
	if p.Logits && sides[0].normedApart() {
		b.norm = p.compared(result, sides, (*side).norm, block.normInputs)
	}
	if p.Logits && sides[0].settings().Sandwich {
		b.finish = p.sandwichEnd(result, sides)
	}
	if k.pair != nil {
		b.run = k.pair(p, result, sides)
	} else {
		b.run = p.compared(result, sides, k.prepare, func(b block) located { return b.allInputs()[0] })
	}
	return b
}

// normedApart reports whether the block's norm is run and judged on its own.
func (b block) normedApart() bool { return b.Norm != "" && !b.IsMixer() && !b.settings().Sandwich }

func (s *side) norm(b block) computation {
	weight := s.vector(b.Ranks[0][b.Norm], b.Norm, s.spec.Hidden)
	return func(dst, x matrix) {
		defer s.scope()()
		s.Add(dst, s.normalised(x, weight, s.spec.NormEps), 1)
	}
}

func (b block) normInputs() located {
	in := diagnose.Inputs{Settings: b.spec.NormEps}
	in.Add(diagnose.StageNorm, b.Norm, b.Ranks[0][b.Norm])
	return located{b.place(string(b.Norm)), in}
}
