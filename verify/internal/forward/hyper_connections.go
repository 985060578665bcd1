package forward

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

// With hyper-connections a row of pass.stream holds a token's streams side by side. What is judged is each
// token's coefficients: n for reading the streams, n for writing to them, and n*n for mixing them.

func init() { joins[model.JoinHyper] = joinHyper }

func joinHyper(p *pass, blocks []prepared) {
	n, rows := p.spec().Streams(), p.stream.Rows
	for _, b := range blocks {
		end := p.scope()
		coefficients, output, next := p.matrix(rows, (2+n)*n), p.matrix(rows, p.spec().Hidden), p.matrix(rows, p.stream.Cols)
		b.hyper(coefficients, p.stream)
		b.run(output, p.normed(b, p.read(p.stream, coefficients)))
		for to := range n {
			p.addWeighted(p.streamOf(next, to), output, coefficients.ColRange(n+to, 1))
			for from := range n {
				p.addWeighted(p.streamOf(next, to), p.streamOf(p.stream, from), coefficients.ColRange((2+from)*n+to, 1))
			}
		}
		p.ScaleRows(p.stream, p.matrix(rows, 1)) // by zeros
		p.Add(p.stream, next, 1)
		end()
	}
}

func (p *pass) streamOf(streams matrix, i int) matrix {
	return streams.ColRange(i*p.spec().Hidden, p.spec().Hidden)
}

// spread returns x as each of the streams.
func (p *pass) spread(x matrix) matrix {
	n := p.spec().Streams()
	if n == 1 {
		return x
	}
	streams := p.matrix(x.Rows, n*x.Cols)
	for i := range n {
		p.Add(p.streamOf(streams, i), x, 1)
	}
	return streams
}

// read returns the sum of the streams, weighted by the first coefficients.
func (p *pass) read(streams, coefficients matrix) matrix {
	sum := p.matrix(streams.Rows, p.spec().Hidden)
	for i := range p.spec().Streams() {
		p.addWeighted(sum, p.streamOf(streams, i), coefficients.ColRange(i, 1))
	}
	return sum
}

// addWeighted adds each row of x, times its weight, to that of dst.
func (m *device) addWeighted(dst, x, weights matrix) {
	defer m.scope()()
	m.Scatter(dst, x, m.upload(table{Values: recording.Floats(span(0, x.Rows)), Cols: 1}), weights)
}

// connection is one side's hyper-connection, or its collapse of the streams.
type connection struct {
	roles model.HyperRoles
	share rankview.Share
	place outcome.Finding
	// reads says that it only reads the streams.
	reads bool
}

func (b block) connection() connection {
	return connection{roles: b.Hyper(), share: b.Ranks[0], place: b.place(b.name() + " hyper-connection")}
}

func (c connection) inputs(spec *model.Spec) located {
	type settings struct {
		model.Hyper
		normEps float64
	}
	in := diagnose.Inputs{Settings: settings{spec.Layers[0].Hyper, spec.NormEps}}
	for _, role := range c.roles.All() {
		in.Add("", role, c.share[role])
	}
	return located{c.place, in}
}

// connect prepares each side's connection, and returns a computation that gives and judges its coefficients.
func (p *pass) connect(results *[]outcome.Block, sides []connection) computation {
	return p.judged(results,
		lists.Map(sides, func(i int, c connection) computation { return p.sides[i].coefficients(c) }),
		lists.Map(sides, func(i int, c connection) located { return c.inputs(p.sides[i].spec) }))
}

// collapse prepares what makes one stream of all. With only one there is nothing to do.
func (p *pass) collapse(results *[]outcome.Block, connectionOf func(i int, s *side) connection) func(streams matrix) matrix {
	if p.spec().Streams() == 1 {
		return func(stream matrix) matrix { return stream }
	}
	run := p.connect(results, lists.Map(p.sides, connectionOf))
	return func(streams matrix) matrix {
		coefficients := p.matrix(streams.Rows, p.spec().Streams())
		run(coefficients, streams)
		return p.read(streams, coefficients)
	}
}

const collapseName = "collapse"

func (s *side) finalCollapse() connection {
	s.where = collapseName
	outer, err := s.Ranks.Outer()
	if err != nil {
		s.failf("%w", err)
	}
	return connection{model.Collapse(), outer.Collapse, outcome.Finding{Check: outcome.Logits, Block: collapseName}, true}
}

func (s *side) coefficients(c connection) computation {
	device, h, n := s.sparse(), s.spec.Layers[0].Hyper, s.spec.Streams()
	rows, parts := (2+n)*n, 3
	if c.reads {
		rows, parts = n, 1
	}
	project := s.projection(c.share, c.roles.Weight, "", rows, n*s.spec.Hidden)
	bias, scales := s.vector(c.share[c.roles.Bias], c.roles.Bias, rows), s.vector(c.share[c.roles.Scale], c.roles.Scale, parts)
	return func(dst, x matrix) {
		defer s.scope()()
		x = project.product(s.normalised(x, nil, s.spec.NormEps))
		device.Connect(x, kernels.Connection{Scales: s.uploadRow(scales), Bias: s.uploadRow(bias), Streams: n, Iterations: h.Iterations, Eps: float32(h.Eps)})
		s.Add(dst, x, 1)
	}
}

// hyperProjection is mtpProjection for several streams: each gets its own projection, plus that of the embedding.
func (s *side) hyperProjection(b block, next *matrix) computation {
	hidden, own := s.spec.Hidden, b.Ranks[0]
	embeddingNorm, hiddenNorm := s.vector(own[model.MTPEmbeddingNorm], model.MTPEmbeddingNorm, hidden), s.vector(own[model.MTPHiddenNorm], model.MTPHiddenNorm, hidden)
	ofEmbedding := s.projection(own, model.MTPEmbeddingProjection, "", hidden, hidden)
	ofHidden := s.projection(own, model.MTPHiddenProjection, "", hidden, hidden)
	return func(dst, x matrix) {
		defer s.scope()()
		embedded := ofEmbedding.product(s.normalised(next.RowRange(0, x.Rows), embeddingNorm, s.spec.NormEps))
		// The weights pass by once, so the streams go through them one above the other.
		n := s.spec.Streams()
		streams := s.matrix(n*x.Rows, hidden)
		for i := range n {
			s.Add(streams.RowRange(i*x.Rows, x.Rows), x.ColRange(i*hidden, hidden), 1)
		}
		projected := ofHidden.product(s.normalised(streams, hiddenNorm, s.spec.NormEps))
		for i := range n {
			s.Add(dst.ColRange(i*hidden, hidden), projected.RowRange(i*x.Rows, x.Rows), 1)
			s.Add(dst.ColRange(i*hidden, hidden), embedded, 1)
		}
	}
}
