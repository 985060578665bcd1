package forward

import (
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func init() {
	kinds[model.DeltaNetBlock] = kind{
		prepare: func(s *side, b block) computation {
			return inTurn(lists.Map(b.Ranks, func(_ int, rank rankview.Share) computation { return s.deltaNet(b, rank) }))
		},
		inputs: deltaNetInputs,
		activations: func(o *Options, w Workload, layer int) int {
			d := &o.A.Model.Spec.Layer(layer).DeltaNet
			return w.Tokens * len(o.Subjects()) * 4 * (d.Keys() + d.Values())
		},
	}
}

// inTurn sums the ranks' outputs.
func inTurn(ranks []computation) computation {
	return func(dst, x matrix) {
		for _, run := range ranks {
			run(dst, x)
		}
	}
}

// unitLengthEps is added to the square of a query's or a key's length.
const unitLengthEps = 1e-6

// deltaNet prepares one tensor rank.
func (s *side) deltaNet(b block, rank rankview.Share) computation {
	d, hidden, scanner := b.settings().DeltaNet, s.spec.Hidden, s.scanner()
	d.KeyHeads, d.ValueHeads = d.KeyHeads/len(b.Ranks), d.ValueHeads/len(b.Ranks)
	keys, values := d.Keys(), d.Values()
	vector := func(role model.Role, n int) []float32 { return s.vector(rank[role], role, n) }
	linear := func(role model.Role, out, in int) *stack {
		return s.linear(rank[role], rankview.Weight{}, role, out, in)
	}

	norm, stateNorm := vector(model.AttentionNorm, hidden), vector(model.DeltaStateNorm, d.ValueDim)
	stepBias, logRate := vector(model.DeltaStepBias, d.ValueHeads), vector(model.DeltaLogRate, d.ValueHeads)
	taps := s.taps(rank[model.DeltaConv], model.DeltaConv, 2*keys+values, d.Kernel)
	qkv, alpha, beta := linear(model.DeltaQKV, 2*keys+values, hidden), linear(model.DeltaAlpha, d.ValueHeads, hidden), linear(model.DeltaBeta, d.ValueHeads, hidden)
	gate, output := linear(model.DeltaGate, values, hidden), linear(model.DeltaOutput, hidden, values)
	return func(dst, x matrix) {
		defer s.scope()()
		x = s.normalised(x, norm, s.spec.NormEps)
		convolved := s.matrix(x.Rows, 2*keys+values)
		scanner.Convolve(convolved, qkv.product(x), s.upload(taps), matrix{}, s.length)
		r := kernels.Recurrence{
			Q:    s.toLength(convolved.ColRange(0, keys).Heads(d.KeyHeads, d.KeyDim), 1/math.Sqrt(float64(d.KeyDim))),
			K:    s.toLength(convolved.ColRange(keys, keys).Heads(d.KeyHeads, d.KeyDim), 1),
			V:    convolved.ColRange(2*keys, values).Heads(d.ValueHeads, d.ValueDim),
			Step: alpha.product(x), Beta: beta.product(x),
			StepBias: s.uploadRow(stepBias), LogRate: s.uploadRow(logRate), Length: s.length,
		}
		mixed := s.matrix(x.Rows, values).Heads(d.ValueHeads, d.ValueDim)
		scanner.Scan(mixed, r)
		s.RMSNorm(mixed, mixed, s.uploadRow(stateNorm), float32(s.spec.NormEps))
		s.Activate(mixed.Matrix, gate.product(x), mixed.Matrix, kernels.Activation{Kind: kernels.SiLU})
		output.addProduct(dst, mixed.Matrix, matrix{})
	}
}

// toLength scales each head to a length, in place. An RMS norm leaves it as long as the root of its width.
func (s *side) toLength(x kernels.Heads, length float64) kernels.Heads {
	width := float64(x.Width)
	s.RMSNorm(x, x, s.uploadRow(slices.Repeat([]float32{float32(length / math.Sqrt(width))}, x.Width)), float32(unitLengthEps/width))
	return x
}

func deltaNetInputs(b block) []located {
	d := &b.settings().DeltaNet
	return b.sectioned(
		map[model.Role]string{
			model.DeltaQKV: stageInput, model.DeltaGate: stageInput, model.DeltaBeta: stageInput, model.DeltaAlpha: stageInput,
			model.DeltaConv: stageConvolution, model.DeltaStateNorm: diagnose.StageNorm, model.DeltaOutput: stageOutput,
		},
		map[model.Role][]section{
			model.DeltaQKV:  {{"delta query", d.Keys()}, {"delta key", d.Keys()}, {"delta value", d.Values()}},
			model.DeltaConv: {{"query convolution", d.Keys()}, {"key convolution", d.Keys()}, {"value convolution", d.Values()}},
		})
}
