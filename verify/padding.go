package verify

import (
	"context"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Training frameworks pad the vocabulary, and their softmax counts the padding rows. A probability p on
// those rows adds about p to the loss.
const (
	paddingLimit = 1e-3
	// paddingLogits bounds the logits that are brought to the host to measure it.
	paddingLogits = 2 << 20
)

// tokenRowsOf returns how many of a subject's rows are tokens. Where its own Spec cannot tell, the other's may.
func (r *run) tokenRowsOf(s *Subject) int {
	rows := s.Model.Spec.Vocab
	for _, other := range r.subjects() {
		if s.Model.Spec.VocabPadded && other.Model.Spec != nil {
			rows = min(rows, other.Model.Spec.Vocab)
		}
	}
	return rows
}

// paddingOf returns the stored rows that follow the tokens in the embedding or the head. It has none if
// the ranks cannot be read, which the logits check reports.
func (r *run) paddingOf(s *Subject, role model.Role) Weight {
	if s.Ranks == nil || s.Model.Spec == nil {
		return Weight{}
	}
	view, err := s.Ranks.Outer()
	if err != nil {
		return Weight{}
	}
	stored, tokens := view.joined(role), r.tokenRowsOf(s)
	if stored.Len(0) <= tokens || stored.Len(1) != s.Model.Spec.Hidden {
		return Weight{}
	}
	return stored.Narrow(0, tokens, stored.Len(0)-tokens)
}

// comparePadding compares the padding rows that both sides have. A conversion must keep those that are
// not zeros. Between any other two checkpoints a difference is told, but changes no token's logit.
func (r *run) comparePadding(ctx context.Context) error {
	for _, role := range []model.Role{model.Embedding, model.Head} {
		want, got := r.paddingOf(r.a, role), r.paddingOf(r.b, role)
		rows := min(want.Len(0), got.Len(0))
		if rows == 0 || want.Len(1) != got.Len(1) || r.tokenRowsOf(r.a) != r.tokenRowsOf(r.b) || role == model.Head && r.a.Model.Spec.Tied && r.b.Model.Spec.Tied {
			continue
		}
		want, got = want.Narrow(0, 0, rows), got.Narrow(0, 0, rows)
		c := &comparison{finding: Finding{Check: CheckTensors, Param: model.Param{Role: role}.String() + " padding"}, want: want, got: got, box: tensor.Whole(got.shape)}
		if r.a.Edited != nil {
			if source, err := sketchOf(want); err != nil {
				return err
			} else if source.squares == 0 {
				continue
			}
			c.want = shard.Cast(want, got.dtype)
		}
		if _, err := r.compareAll(ctx, []*comparison{c}, nil); err != nil {
			return err
		}
		switch {
		case c.result.Count == 0:
		case r.a.Edited != nil:
			f := c.describe()
			f.Cause = "the source's padding rows were not kept"
			r.report.add(f)
		default:
			r.report.PaddingDiffers = true
			r.report.warnf("the padding rows of the %s differ between %s and %s, by up to %.3g", role, r.a.Name, r.b.Name, c.result.MaxAbs)
		}
	}
	return nil
}

// paddingMeter gathers one side's softmax over its stored head, for a sample of the tokens.
type paddingMeter struct {
	*side
	rows *stack
	// For each token: the logarithm of the sum of the exponentials of the vocabulary's logits, and their sum.
	logTotal, sum []float64
}

// paddingMeter returns nil for a side with no padding.
func (p *pass) paddingMeter(s *side) *paddingMeter {
	rows := p.paddingOf(s.Subject, model.Head)
	if rows.Absent() || p.tokenRowsOf(s.Subject) != p.vocabulary() {
		return nil
	}
	tokens := min(p.tokens, max(leastTokens, paddingLogits/p.vocabulary()))
	return &paddingMeter{s, s.linear(rows, Weight{}, model.Head, rows.Len(0), s.spec.Hidden), slices.Repeat([]float64{math.Inf(-1)}, tokens), make([]float64, tokens)}
}

// sample returns the last rows, which come from the side's own activations.
func (m *paddingMeter) sample(x matrix) matrix { return x.RowRange(x.Rows-len(m.sum), len(m.sum)) }

// add takes in the logits of a run of the vocabulary.
func (m *paddingMeter) add(logits matrix) {
	values := m.download(m.sample(logits))
	for t := range m.sum {
		m.logTotal[t] = logSumExp(m.logTotal[t], values.row(t))
		for _, logit := range values.row(t) {
			m.sum[t] += float64(logit)
		}
	}
}

// logSumExp returns log(exp(start) + the sum of exp(logit)).
func logSumExp(start float64, logits []float32) float64 {
	largest := max(start, float64(slices.Max(logits)))
	total := math.Exp(start - largest)
	for _, logit := range logits {
		total += math.Exp(float64(logit) - largest)
	}
	return largest + math.Log(total)
}

// judgePadding reports the probability that the padding takes, given the head's input. In an untrained
// model any row takes as much as a token, so it warns only where mean rows would take far less.
func (p *pass) judgePadding(m *paddingMeter, input matrix) {
	logits := p.download(m.rows.product(m.sample(input)))
	result := Padding{Name: m.Name, Rows: logits.cols}
	for t, logTotal := range m.logTotal {
		share := func(logPadding float64) Measure {
			return Measure(1 / (1 + math.Exp(logTotal-logPadding)) / float64(len(m.sum)))
		}
		result.Probability += share(logSumExp(math.Inf(-1), logits.row(t)))
		// The head is linear, so the mean row's logit is the mean logit.
		result.WithMeanRows += share(m.sum[t]/float64(p.vocabulary()) + math.Log(float64(result.Rows)))
	}
	if !result.WithMeanRows.finite() {
		return // The tokens' own logits are not finite, which has been reported.
	}
	p.forward.Padding = append(p.forward.Padding, result)
	if !result.Probability.within(max(paddingLimit, 2*float64(result.WithMeanRows))) {
		p.report.warnf("%s: the head's %s take %v of the probability, which raises the training loss; "+
			"filled by --vocab-padding mean, and not with zeros, they would take %v", m.Name, count(result.Rows, "padding row"), result.Probability, result.WithMeanRows)
	}
}
