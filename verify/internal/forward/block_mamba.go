package forward

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func init() {
	kinds[model.MambaBlock] = kind{
		prepare: func(s *side, b block) computation {
			return inTurn(lists.Map(b.Ranks, func(_ int, rank rankview.Share) computation { return s.mamba(b, rank) }))
		},
		inputs: mambaInputs,
	}
}

// mamba prepares one tensor rank.
func (s *side) mamba(b block, rank rankview.Share) computation {
	m, hidden, scanner := b.settings().Mamba, s.spec.Hidden, s.scanner()
	m.Heads, m.Groups = m.Heads/len(b.Ranks), m.Groups/len(b.Ranks)
	inner, states := m.Inner(), m.States()
	channels := inner + 2*states
	vector := func(role model.Role, n int) []float32 { return s.vector(rank[role], role, n) }

	norm, stateNorm := vector(model.AttentionNorm, hidden), vector(model.MambaStateNorm, inner)
	stepBias, logRate, skip := vector(model.MambaStepBias, m.Heads), vector(model.MambaLogRate, m.Heads), vector(model.MambaSkip, m.Heads)
	taps, convBias := s.taps(rank[model.MambaConv], model.MambaConv, channels, m.Kernel), vector(model.MambaConvBias, channels)
	input, output := s.projection(rank, model.MambaInput, "", inner+channels+m.Heads, hidden), s.projection(rank, model.MambaOutput, "", hidden, inner)
	return func(dst, x matrix) {
		defer s.scope()()
		projected := input.product(s.normalised(x, norm, s.spec.NormEps))
		convolved, mixed := s.matrix(x.Rows, channels), s.matrix(x.Rows, inner)
		scanner.Convolve(convolved, projected.ColRange(inner, channels), s.upload(taps), s.uploadRow(convBias), s.length)
		scanner.Scan(mixed.Heads(m.Heads, m.HeadDim), kernels.Recurrence{
			V:    convolved.ColRange(0, inner).Heads(m.Heads, m.HeadDim),
			K:    convolved.ColRange(inner, states).Heads(m.Groups, m.State),
			Q:    convolved.ColRange(inner+states, states).Heads(m.Groups, m.State),
			Step: projected.ColRange(inner+channels, m.Heads), Length: s.length,
			StepBias: s.uploadRow(stepBias), LogRate: s.uploadRow(logRate), Skip: s.uploadRow(skip),
		})
		s.Activate(mixed, projected.ColRange(0, inner), mixed, kernels.Activation{Kind: kernels.SiLU})
		weights, width := s.uploadRow(stateNorm), inner/m.Groups
		for first := 0; first < inner; first += width {
			group := mixed.ColRange(first, width).Heads(1, width)
			s.RMSNorm(group, group, weights.ColRange(first, width), float32(s.spec.NormEps))
		}
		output.addProduct(dst, mixed, matrix{})
	}
}

func mambaInputs(b block) []located {
	m := &b.settings().Mamba
	xBC := func(of model.Role) []section {
		return []section{{"x " + of, m.Inner()}, {"B " + of, m.States()}, {"C " + of, m.States()}}
	}
	return b.sectioned(
		map[model.Role]string{
			model.MambaInput: stageInput, model.MambaConv: stageConvolution, model.MambaConvBias: stageConvolution,
			model.MambaStateNorm: diagnose.StageNorm, model.MambaOutput: stageOutput,
		},
		map[model.Role][]section{
			model.MambaInput:    append(append([]section{{"z projection", m.Inner()}}, xBC("projection")...), section{"dt projection", m.Heads}),
			model.MambaConv:     xBC("convolution"),
			model.MambaConvBias: xBC("convolution bias"),
		})
}
