package verify

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/moeckpt/moeckpt/model"
)

// The names of the blocks. Those of a second sublayer end in " 2".
const (
	blockEmbedding      = "embedding"
	blockAttention      = "attention"
	blockNorm           = "mlp norm"
	blockDense          = "dense mlp"
	blockRouter         = "router"
	blockShared         = "shared expert"
	blockMoE            = "moe"
	blockRecordedMoE    = "recorded moe"
	blockRecordedLayer  = "recorded layer"
	blockHead           = "head"
	blockLogits         = "logits"
	blockRecordedLogits = "recorded logits"
)

// pass is one trip through the weights of both subjects, which serves both forward checks.
//
// Its activations have A's tokens in the first rows and, in a whole-model pass of two subjects, B's
// own in the rest. A's blocks take the first rows and B's take all, so each block of B is compared
// on A's input, and no error snowballs, while B also runs from end to end.
type pass struct {
	*run
	*machine
	sides []*side
	// whole says that attention and the rest run too. Otherwise each MoE block gets random input.
	whole bool
	// ids holds sequences of one length.
	ids []int
	// noise is normal numbers, drawn as they are needed.
	noise  []float32
	random *rand.Rand
	// stream is the residual stream.
	stream  matrix
	forward *Forward
	// diagnoses counts those made, and broken says that A's activations are no longer finite.
	diagnoses int
	broken    bool
}

// step runs a part of the model whose weights are on their way.
type step func()

func (r *run) checkForward(ctx context.Context) error {
	if !r.runsForward() {
		return nil
	}
	if r.b != nil && !sameBlocks(r.a.Model.Spec, r.b.Model.Spec) {
		r.failForward("the architectures differ too much to be run side by side")
		return nil
	}
	device, err := r.Device()
	if err != nil {
		return err
	}
	p := &pass{run: r, whole: r.runs(CheckLogits), random: rand.New(rand.NewPCG(r.Seed, 0))}
	p.machine = &machine{Device: device}
	for _, s := range r.subjects() {
		p.sides = append(p.sides, &side{machine: p.machine, Subject: s, spec: s.Model.Spec})
	}
	if err := p.chooseInput(); err != nil {
		return err
	}
	p.loader = newLoader(ctx, device, r.weightBytes, r.Jobs)
	defer p.loader.close()
	defer p.scope()()
	p.forward = &Forward{Device: device.Name(), Tokens: p.tokens, Seed: r.Seed, Tolerance: r.limits.block, Lossy: r.AllowRerouting, Layers: []LayerResult{}}
	r.report.Forward = p.forward
	if err := p.runSteps(); err != nil {
		return err
	}
	p.summarise()
	if p.broken {
		r.dump = nil
	}
	return nil
}

// failForward fails both forward checks for a difference in the architectures.
func (r *run) failForward(message string) {
	for _, check := range []Check{CheckMoE, CheckLogits} {
		if r.runs(check) {
			r.report.result(check).Summary = "not run"
			r.report.add(Finding{Check: check, Block: "config", Message: message, Cause: causeConfig})
		}
	}
}

func (p *pass) spec() *model.Spec { return p.sides[0].spec }

// last returns B, or A if it is alone.
func (p *pass) last() *side { return p.sides[len(p.sides)-1] }

// runSteps prepares each step while the one before has yet to run, so that the loader never idles.
func (p *pass) runSteps() error {
	layers := len(p.spec().Layers)
	check, sizes := CheckMoE, p.layerBytes()
	if p.whole {
		check = CheckLogits
	}
	prepare := func(i int) step {
		defer p.loader.start()
		if i < layers {
			return p.layer(i)
		}
		return p.head()
	}
	current := prepare(0)
	p.embed()
	for i := 0; i <= layers && !p.broken; i++ {
		var next step
		if i < layers {
			next = prepare(i + 1)
		}
		if p.loader.err() != nil {
			break
		}
		current()
		current = next
		p.Progress(check, sizes[i], sizes[layers])
	}
	if err := p.loader.err(); err != nil {
		return err
	}
	return p.Sync()
}

// layerBytes returns roughly the bytes of A's weights up to the end of each layer, and then of all.
func (p *pass) layerBytes() []int64 {
	spec := p.spec()
	sizes := make([]int64, len(spec.Layers)+1)
	for param := range spec.Params() {
		layer := param.Layer
		if param.Role == model.Head {
			layer = len(spec.Layers)
		}
		if param.Role != model.Embedding && param.Layer < len(spec.Layers) && (p.whole || param.Role.OfExpert()) {
			sizes[layer] += 2 * int64(spec.Shape(param).Elements())
		}
	}
	for i := range spec.Layers {
		sizes[i+1] += sizes[i]
	}
	return sizes
}

// layer prepares a layer's blocks, in the order in which they will run.
func (p *pass) layer(i int) step {
	spec := &p.spec().Layers[i]
	if !p.whole && spec.MoE.Experts == 0 {
		return func() {}
	}
	result := &LayerResult{Layer: i}
	views := p.layerViews(i)
	if p.loader.err() != nil {
		return nil
	}
	var run step
	if p.whole {
		run = p.sublayers(result, views)
	} else {
		moe := p.moe(result, views)
		run = func() { moe(p.matrix(p.tokens, p.spec().Hidden), p.stream) }
	}
	return func() {
		defer p.scope()()
		run()
		if p.stream.Rows > p.tokens {
			result.Drift = new(p.distance(p.stream.RowRange(0, p.tokens), p.own(p.stream)).error())
		}
		if p.whole {
			p.followRecordedStream(result)
		}
		p.forward.Layers = append(p.forward.Layers, *result)
		p.forward.Routing.add(result.Routing)
	}
}

func (p *pass) layerViews(i int) []Layer {
	return each(p.sides, func(_ int, s *side) Layer {
		s.where = fmt.Sprint("layer ", i)
		view, err := s.Ranks.Layer(i)
		if want := s.spec.Layers[i].Sublayers(); err == nil && p.whole && len(view.Sublayers) != want {
			err = fmt.Errorf("the ranks hold %d sublayers, want %d", len(view.Sublayers), want)
		}
		if err != nil {
			s.failf("%w", err)
		}
		return view
	})
}

// sublayers prepares a whole layer. The MoE block reads the first norm, and is added last.
func (p *pass) sublayers(result *LayerResult, views []Layer) step {
	spec := &p.spec().Layers[result.Layer]
	type sublayer struct{ attention, norm, dense, moe block }
	all := make([]sublayer, spec.Sublayers())
	for n := range all {
		pair := func(name string, prepare func(*side, Sublayer) (block, suspect)) block {
			if n > 0 {
				name = fmt.Sprint(name, " ", n+1)
			}
			blocks, suspects := make([]block, len(views)), make([]suspect, len(views))
			for i, s := range p.sides {
				blocks[i], suspects[i] = prepare(s, views[i].Sublayers[n])
			}
			return p.compared(Finding{Check: CheckLogits, Layer: &result.Layer, Block: name}, &result.Blocks, blocks, suspects)
		}
		all[n].attention = pair(blockAttention, func(s *side, view Sublayer) (block, suspect) {
			attention := s.spec.Layers[result.Layer].Attention
			return s.attention(attention, view, p.length), attentionSuspect(attention, s.spec.NormEps, view)
		})
		all[n].norm = pair(blockNorm, func(s *side, view Sublayer) (block, suspect) {
			return s.norm(view.MLPNorm, model.MLPNorm), normSuspect(view.MLPNorm, s.spec.NormEps)
		})
		if spec.Dense > 0 {
			all[n].dense = pair(blockDense, func(s *side, view Sublayer) (block, suspect) { return s.mlp(view.Dense), mlpSuspect(view.Dense) })
		}
		if n == 0 && spec.MoE.Experts > 0 {
			all[n].moe = p.moe(result, views)
		}
	}
	return func() {
		routed := p.matrix(p.stream.Rows, p.stream.Cols)
		for _, blocks := range all {
			blocks.attention(p.stream, p.stream)
			normed := p.matrix(p.stream.Rows, p.stream.Cols)
			blocks.norm(normed, p.stream)
			if blocks.dense != nil {
				blocks.dense(p.stream, normed)
			}
			if blocks.moe != nil {
				blocks.moe(routed, normed)
			}
		}
		p.Add(p.stream, routed, 1)
	}
}

// compared returns a block that runs each side's and judges them. Its dst may be its x.
func (p *pass) compared(place Finding, results *[]Block, blocks []block, suspects []suspect) block {
	return func(dst, x matrix) {
		defer p.scope()()
		outputs := each(blocks, func(i int, run block) matrix {
			input := x.RowRange(0, p.tokens*(i+1))
			output := p.matrix(input.Rows, input.Cols)
			run(output, input)
			return output
		})
		p.judge(place, results, p.distance(outputs[0], outputs[len(outputs)-1]), suspects)
		p.addOutputs(dst, outputs)
	}
}

// addOutputs adds A's output to A's rows of dst, and what B made of its own input to the rest.
func (p *pass) addOutputs(dst matrix, outputs []matrix) {
	for i := range dst.Rows / p.tokens {
		p.Add(dst.RowRange(i*p.tokens, p.tokens), p.own(outputs[i]), 1)
	}
}

// own returns the last rows, which a side computed from its own activations.
func (p *pass) own(m matrix) matrix { return m.RowRange(m.Rows-p.tokens, p.tokens) }

// judge records a block's error, and reports and diagnoses a failure.
func (p *pass) judge(place Finding, results *[]Block, d distance, suspects []suspect) {
	ok := d.error().within(p.limits.block)
	if p.b != nil || !ok {
		*results = append(*results, Block{place.Block, d.error(), p.limits.block, ok})
	}
	if !ok {
		p.fail(place, d, suspects)
	}
}

// fail reports a block whose error is too large. Once A is not finite, all that follows is too.
func (p *pass) fail(place Finding, d distance, suspects []suspect) {
	if p.broken {
		return
	}
	switch {
	case !Measure(d.norm).finite():
		place, p.broken = place.saying("NaN or infinity in %s", p.a.Name), true
		place.NotFinite = true
	case !Measure(d.gap).finite():
		place = place.saying("NaN or infinity in %s", p.b.Name)
	default:
		place.Message = differsBy(d.error(), p.limits.block)
	}
	if place.NotFinite {
		p.diagnoses = 0 // The tensor to blame is worth one more reading.
	}
	p.report.add(p.diagnose(place, suspects))
}

// each returns the results of f for the elements of a list.
func each[T, R any](list []T, f func(int, T) R) []R {
	results := make([]R, len(list))
	for i, element := range list {
		results[i] = f(i, element)
	}
	return results
}
