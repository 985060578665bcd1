package forward

import (
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// This file has Gemma 4's sandwich norms, and its scaled embedding and capped logits.

func init() {
	joins[model.JoinSandwich] = func(p *pass, blocks []prepared) {
		for _, b := range blocks {
			output := p.matrix(p.stream.Rows, p.stream.Cols)
			b.run(output, p.stream)
			b.finish(p.stream, output)
		}
	}
}

// sandwichEnd prepares what adds a block's output to the stream: its norm, and after the last block the layer's scale.
func (p *pass) sandwichEnd(result *outcome.Layer, sides []block) computation {
	judged := func(role model.Role, prepare func(*side, block) computation) computation {
		return p.compared(result, lists.Map(sides, func(_ int, b block) block {
			b.Norm = role
			return b
		}), prepare, block.normInputs)
	}
	if sides[0].IsMixer() {
		return judged(model.PostAttentionNorm, (*side).norm)
	}
	norm, scale := judged(model.PostMLPNorm, (*side).norm), judged(model.LayerScale, (*side).layerScale)
	return func(dst, x matrix) {
		norm(dst, x)
		p.overwrite(dst, scale, dst)
	}
}

func (s *side) layerScale(b block) computation {
	scale := s.vector(b.Ranks[0][model.LayerScale], model.LayerScale, 1)
	return func(dst, x matrix) { s.Add(dst, x, scale[0]) }
}

// sandwich holds the vectors that an MoE block applies itself, by role. It is nil in other layers.
type sandwich map[model.Role][]float32

func (m *moeBlock) readSandwich() sandwich {
	if !m.view.settings().Sandwich {
		return nil
	}
	own := m.view.Ranks[0]
	vectors := sandwich{model.ExpertScale: m.vector(own[model.ExpertScale], model.ExpertScale, m.Experts)}
	for _, role := range []model.Role{model.RouterNorm, model.MLPNorm, model.SharedNorm, model.PostRoutedNorm, model.PostSharedNorm} {
		vectors[role] = m.vector(own[role], role, m.spec.Hidden)
	}
	for i := range vectors[model.RouterNorm] {
		vectors[model.RouterNorm][i] /= float32(math.Sqrt(float64(m.spec.Hidden)))
	}
	return vectors
}

// normedBy returns x through one of the sandwich's norms, or x itself in other layers.
func (m *moeBlock) normedBy(role model.Role, x matrix) matrix {
	if m.sandwich == nil {
		return x
	}
	return m.normalised(x, m.sandwich[role], m.spec.NormEps)
}

// scaleExperts multiplies each expert's sorted rows by its scale.
func (r *moeRun) scaleExperts(bounds []int) {
	if r.sandwich == nil || r.loader.Err() != nil {
		return
	}
	scales := table{Cols: 1}
	for e, scale := range r.sandwich[model.ExpertScale] {
		scales.Values = append(scales.Values, slices.Repeat([]float32{scale}, bounds[e+1]-bounds[e])...)
	}
	r.ScaleRows(r.sorted, r.upload(scales))
}

// addSandwichInputs adds the vectors in these roles, if the block has them.
func (b block) addSandwichInputs(in *diagnose.Inputs, stage string, roles ...model.Role) {
	for _, role := range roles {
		if b.settings().Sandwich {
			in.Add(stage, role, b.Ranks[0][role])
		}
	}
}

// scaleEmbedded multiplies embedded tokens by sqrt(Hidden), if the model does.
func (s *side) scaleEmbedded(values []float32) {
	for i := 0; s.spec.ScaledEmbedding && i < len(values); i++ {
		values[i] *= float32(math.Sqrt(float64(s.spec.Hidden)))
	}
}

// capped returns limit * tanh(logits / limit), if the model has such a limit. tanh(x) is sigmoid(2x) - sigmoid(-2x).
func (s *side) capped(logits matrix) matrix {
	limit := float32(s.spec.LogitCap)
	if limit == 0 {
		return logits
	}
	result := s.matrix(logits.Rows, logits.Cols)
	for _, sign := range []float32{1, -1} {
		end := s.scope()
		term := s.matrix(logits.Rows, logits.Cols)
		s.Add(term, logits, 2*sign/limit)
		s.Activate(term, term, matrix{}, kernels.Activation{Kind: kernels.Sigmoid})
		s.Add(result, term, sign*limit)
		end()
	}
	return result
}
