package forward

import (
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// Training frameworks pad the vocabulary, and their softmax counts the padding rows. A probability p on
// those rows adds about p to the loss.
const (
	paddingLimit = 1e-3
	// paddingLogits bounds the logits that are brought to the host to measure it.
	paddingLogits = 2 << 20
)

// paddingMeter gathers one side's softmax over its stored head, for a sample of the tokens.
type paddingMeter struct {
	*side
	rows *stack
	// For each token: the logarithm of the sum of the exponentials of the vocabulary's logits, and their sum.
	logTotal, sum []float64
}

// paddingMeter returns nil for a side with no padding.
func (p *pass) paddingMeter(s *side) *paddingMeter {
	rows := p.PaddingRows(s.Subject, model.Head)
	if rows.Absent() || p.TokenRows(s.Subject) != p.vocabulary() {
		return nil
	}
	if !p.Share.HasEmbedding() { // Only the model's own activations give its own probabilities.
		p.result.Unexercised = append(p.result.Unexercised, "the probability on the padding rows")
		return nil
	}
	tokens := min(p.Tokens, max(leastTokens, paddingLogits/p.vocabulary()))
	return &paddingMeter{s, s.linear(rows, rankview.Weight{}, model.Head, rows.Len(0), s.spec.Hidden), slices.Repeat([]float64{math.Inf(-1)}, tokens), make([]float64, tokens)}
}

// sample returns the last rows, which come from the side's own activations.
func (m *paddingMeter) sample(x matrix) matrix { return x.RowRange(x.Rows-len(m.sum), len(m.sum)) }

// add takes in the logits of a run of the vocabulary.
func (m *paddingMeter) add(logits matrix) {
	values := m.download(m.sample(logits))
	for t := range m.sum {
		m.logTotal[t] = logSumExp(m.logTotal[t], values.Row(t))
		for _, logit := range values.Row(t) {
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

// judgePadding reports the probability that the padding takes, given the head's input.
func (p *pass) judgePadding(m *paddingMeter, input matrix) {
	logits := p.download(m.rows.product(m.sample(input)))
	result := outcome.Padding{Name: m.Name, Rows: logits.Cols}
	for t, logTotal := range m.logTotal {
		share := func(logPadding float64) outcome.Measure {
			return outcome.Measure(1 / (1 + math.Exp(logTotal-logPadding)) / float64(len(m.sum)))
		}
		result.Probability += share(logSumExp(math.Inf(-1), logits.Row(t)))
		// The head is linear, so the mean row's logit is the mean logit.
		result.WithMeanRows += share(m.sum[t]/float64(p.vocabulary()) + math.Log(float64(result.Rows)))
	}
	if !result.WithMeanRows.Finite() {
		return // The tokens' own logits are not finite, which has been reported.
	}
	if before := p.result.Padding; len(before) > 0 && result.Rows > before[0].Rows && result.Probability > before[0].Probability+paddingLimit {
		p.Log.Warnf("padding takes %v of the probability in %s (%s), and %v in %s (%s), so the training loss rises by the difference; --vocab-multiple sets the number of rows",
			before[0].Probability, before[0].Name, display.Count(before[0].Rows, "row"), result.Probability, m.Name, display.Count(result.Rows, "row"))
	}
	p.result.Padding = append(p.result.Padding, result)
	limit := paddingLimit
	if slices.ContainsFunc(logits.Values, func(logit float32) bool { return logit != 0 }) {
		// Rows that were trained, or filled with the mean, are worth a warning only if mean rows would do far better.
		limit = max(limit, 2*float64(result.WithMeanRows))
	}
	if !result.Probability.Within(limit) {
		advice := fmt.Sprintf("with --vocab-padding mean in place of zeros they would take %v", result.WithMeanRows)
		if result.WithMeanRows > result.Probability*0.9 {
			advice = "--vocab-padding mean would do no better, which is usual before any training"
		}
		p.Log.Warnf("%s: the head's %s take %v of the probability, which raises the training loss; %s",
			m.Name, display.Count(result.Rows, "padding row"), result.Probability, advice)
	}
}
