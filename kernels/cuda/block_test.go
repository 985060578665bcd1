package cuda

import (
	"fmt"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

type blockShape struct{ hidden, width, experts, k int }

var qwen3 = blockShape{hidden: 2048, width: 768, experts: 128, k: 8} // Qwen3-30B-A3B

// moeBlock returns the forward pass of a block with resident weights.
// With given, routing is fixed in advance, so that a near-tie cannot part two devices.
func (r *rig) moeBlock(s blockShape, tokens int, given bool) (forward func()) {
	var (
		none   kernels.Matrix
		plain  kernels.LinearOptions
		pairs  = tokens * s.k
		router = r.stack(tensor.BF16, 1, s.experts, s.hidden)
		first  = r.stack(tensor.BF16, s.experts, 2*s.width, s.hidden)
		second = r.stack(tensor.BF16, s.experts, s.hidden, s.width)

		x, logits, out = r.matrix(tokens, s.hidden), r.matrix(tokens, s.experts), r.matrix(tokens, s.hidden)
		routing        = r.routing(tokens, s.experts, s.k)
		order          = kernels.Dispatch{Rows: r.matrix(tokens, s.k), Offsets: r.matrix(1, s.experts+1)}
		sorted, gateUp = r.matrix(pairs, s.hidden), r.matrix(pairs, 2*s.width)
		inner, y       = r.matrix(pairs, s.width), r.matrix(pairs, s.hidden)
	)
	choice := make([]float32, pairs)
	for i := range choice {
		choice[i] = float32(r.random.IntN(s.experts))
	}
	r.Upload(routing.Experts, choice)
	return func() {
		r.Linear(logits, x, router, plain)
		r.Route(routing, logits, kernels.Router{Renormalise: true, Scale: 1, Given: given})
		r.Sort(order, routing.Experts)
		r.Gather(sorted, x, order.Rows, none)
		r.GroupedLinear(gateUp, sorted, first, order.Offsets, plain)
		r.Activate(inner, gateUp.ColRange(0, s.width), gateUp.ColRange(s.width, s.width), kernels.Activation{Kind: kernels.SiLU})
		r.GroupedLinear(y, inner, second, order.Offsets, plain)
		r.Scatter(out, y, order.Rows, routing.Weights)
	}
}

func TestRealSizedBlocks(t *testing.T) {
	if testing.Short() {
		t.Skip("holds 1.2 GB of weights")
	}
	for name, s := range map[string]blockShape{
		"qwen3-30b-a3b": qwen3,
		"deepseek-v3":   {hidden: 7168, width: 2048, experts: 8, k: 2},
		"gpt-oss":       {hidden: 2880, width: 2880, experts: 8, k: 4},
	} {
		t.Run(name, func(t *testing.T) {
			agree(t, 0, 1e-5, func(r *rig) { r.moeBlock(s, 256, true)() })
		})
	}
}

// BenchmarkMoEBlock is run beside PyTorch by bench/gpu/run.sh.
func BenchmarkMoEBlock(b *testing.B) {
	for _, tokens := range []int{512, 4096} {
		forward := newRig(b, gpu(b), 0).moeBlock(qwen3, tokens, false)
		for _, mode := range []string{"bf16", "hilo"} {
			b.Run(fmt.Sprintf("tokens=%d/%s", tokens, mode), func(b *testing.B) {
				if mode == "bf16" {
					usePlainBF16(b)
				}
				forward()
				must.OK(b, gpu(b).Sync())
				b.ResetTimer()
				for range b.N {
					forward()
				}
				must.OK(b, gpu(b).Sync())
			})
		}
	}
}
