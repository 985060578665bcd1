// Package forward runs two checkpoints side by side on a device, each from the tensors that its ranks store,
// and judges every block. One pass serves both the moe and the logits check.
//
// Each kind of block is a file block_KIND.go, which registers itself. layer.go joins blocks into a layer.
package forward

import (
	"context"
	"math/rand/v2"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/compare"
	"github.com/moeckpt/moeckpt/verify/internal/loader"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
	"github.com/moeckpt/moeckpt/verify/internal/share"
)

// Options say what to run. Those with a namesake in verify.Options have its meaning.
type Options struct {
	rankview.Pair
	Share *share.Share
	// MoE forces tokens through every expert. Logits runs the whole model; without it each MoE block gets random input.
	MoE, Logits bool
	// Tensors is the tensors check, if that runs. Rounded says that B is a cast of A.
	Tensors                 *compare.TensorCheck
	Rounded, AllowRerouting bool
	// Quantised lets B choose its own experts on its own stream, and counts how often they are not A's.
	Quantised bool
	Limits    Limits
	Workload
	Seed uint64
	// Expect is optional. Record asks for Result.Recording.
	Expect *recording.Recording
	Record bool
	// Jobs goroutines load weights, and CompareJobs compare them.
	Jobs, CompareJobs int
	Progress          func(done, total int64)
	Log               *outcome.Log
}

// Result holds the measurements. Findings and warnings go to the Log.
type Result struct {
	Outer       []outcome.Block
	Layers      []outcome.Layer
	Routing     outcome.Routing
	Padding     []outcome.Padding
	Unexercised []string
	// MoEBlocks counts those that ran, and Experts their routed experts.
	MoEBlocks, Experts int
	// Stopped says that a NaN ended the pass before the head.
	Stopped bool
	// Recording is nil if A's activations were not finite.
	Recording *recording.Recording
}

// pass is one trip through the weights of both subjects.
//
// Its activations have A's tokens in the first rows and, in a whole-model pass of two subjects, B's
// own in the rest. A's blocks take the first rows and B's take all. So each block of B is compared
// on A's input, where no error accumulates, while B also runs from end to end.
type pass struct {
	Options
	*device
	ctx   context.Context
	sides []*side
	// ids holds sequences of one length.
	ids []int
	// noise is normal numbers, drawn as they are needed.
	noise  []float32
	random *rand.Rand
	// stream is the residual stream.
	stream matrix
	// predicted is what an MTP layer gives to the head. It is the stream itself, unless the next MTP layer takes
	// something else: all the streams of hyper-connections, or the stream before a shared final norm.
	predicted matrix
	result    Result
	// diagnoses counts those made, and broken says that A's activations are no longer finite.
	diagnoses int
	broken    bool
}

// step runs a part of the model whose weights are already being loaded.
type step func()

// Run makes the pass. A pair must be SideBySide.
func Run(ctx context.Context, on kernels.Device, o Options) (*Result, error) {
	p := &pass{Options: o, device: &device{Device: on}, ctx: ctx, random: rand.New(rand.NewPCG(o.Seed, 0))}
	for i, s := range o.Subjects() {
		p.sides = append(p.sides, &side{device: p.device, Subject: s, index: i, spec: s.Model.Spec, length: o.length})
	}
	if err := p.chooseInput(); err != nil {
		return nil, err
	}
	p.loader = o.newLoader(ctx, on)
	defer p.loader.Close()
	defer p.scope()()
	if err := p.runSteps(); err != nil {
		return nil, err
	}
	p.summarise()
	return &p.result, nil
}

// SideBySide reports whether two architectures can be run block against block.
func SideBySide(a, b *model.Spec) bool {
	return a.Hidden == b.Hidden && slices.EqualFunc(a.Layers, b.Layers, alike)
}

func alike(x, y model.Layer) bool {
	return slices.Equal(x.Blocks(), y.Blocks()) && x.Sandwich == y.Sandwich && x.Hyper.Streams == y.Hyper.Streams &&
		x.Attention.Compressed.Pool == y.Attention.Compressed.Pool && x.Attention.HasIndexer() == y.Attention.HasIndexer() &&
		x.MoE.Experts == y.MoE.Experts && x.MoE.Router.TopK == y.MoE.Router.TopK
}

func (p *pass) spec() *model.Spec { return p.sides[0].spec }

// last returns B, or A if it is alone.
func (p *pass) last() *side { return p.sides[len(p.sides)-1] }

// runSteps prepares each step while the one before has yet to run, so that the loader never idles.
func (p *pass) runSteps() error {
	parts := p.parts()
	prepare := func(i int) step {
		defer p.loader.Start(parts[i].comparisons)
		return parts[i].prepare()
	}
	current := prepare(0)
	p.embed()
	for i := 0; i < len(parts) && !p.broken; i++ {
		var next step
		if i+1 < len(parts) {
			next = prepare(i + 1)
		}
		if p.loader.Err() != nil {
			break
		}
		current()
		current = next
		p.Progress(parts[i].bytesSoFar, parts[len(parts)-1].bytesSoFar)
	}
	if err := p.loader.Err(); err != nil {
		return err
	}
	return p.Sync()
}

// A part is a layer or a head. bytesSoFar is roughly the size of A's weights up to its end.
type part struct {
	prepare     func() step
	comparisons []*loader.Comparison
	bytesSoFar  int64
}

// parts lists the share's layers, the head, and the MTP layers with the head again after the first.
func (p *pass) parts() (parts []part) {
	spec := p.spec()
	sizes, head := make([]int64, len(spec.Layers)+len(spec.MTP)), int64(0)
	for param := range spec.Params() {
		switch size := 2 * int64(spec.Shape(param).Elements()); {
		case param.Role == model.Embedding || !p.Logits && !param.Role.OfExpert():
		case param.Role == model.Head:
			head = size
		default:
			sizes[param.Layer] += size
		}
	}
	var total int64
	add := func(size int64, comparisons []*loader.Comparison, prepare func() step) {
		total += size
		parts = append(parts, part{prepare, comparisons, total})
	}
	if replicated := p.Tensors.OfEmbedding(); len(replicated) > 0 && p.Logits {
		add(0, replicated, p.passEmbeddings)
	}
	for i := range p.depth() {
		if p.Share.HasLayer(i) {
			add(sizes[i], p.Tensors.OfLayer(i), func() step { return p.layer(i) })
		}
		switch last := len(spec.Layers) - 1; {
		case i == last && p.Share.HasHead():
			add(head, p.Tensors.OfHead(), p.head)
		case i == last:
			add(0, nil, func() step { return p.judgeShareEnd })
		case i == last+1:
			add(0, nil, p.mtpHead)
		}
	}
	return parts
}
