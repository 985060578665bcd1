package forward

import (
	"cmp"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

func init() { kinds[model.SparseAttentionBlock] = indexedKind((*attention).latent) }

// indexedKind is attentionKind for attention that may have an indexer.
func indexedKind(prepare func(*attention, []rankview.Share) computation) kind {
	k := attentionKind(prepare)
	k.reach = func(l *model.Layer) []int {
		a := l.Attention
		return []int{a.Window, a.Compressed.Pool, a.Indexer.TopK * max(a.Compressed.Pool, 1)}
	}
	k.activations = func(o *Options, w Workload, layer int) int {
		// Scores and lists of keys lie on the device and on the host, where a number in a list takes 8 bytes.
		const perKey = 8
		a := o.A.Model.Spec.Layer(layer).Attention
		heads := 2*a.Heads*(a.HeadDim+a.ValueDim()) + a.Indexer.Heads*a.Indexer.HeadDim
		return w.Tokens * len(o.Subjects()) * (heads + perKey*cmp.Or(w.length, min(w.Tokens, defaultTokens)))
	}
	return withProbes(k)
}

// sparse returns the device with its operations for chosen keys. Call it while preparing, so that a lack stops the pass.
func (s *side) sparse() kernels.SparseDevice {
	d, ok := s.Device.(kernels.SparseDevice)
	if !ok {
		s.failf("the device %s is no kernels.SparseDevice, which this model needs", s.Device.Name())
	}
	return d
}

// A selection lists, for each token, the keys of its own sequence that it sees.
type selection [][]int

var indexerRoles = []model.Role{
	model.AttentionNorm, model.QueryDown, model.QueryLatentNorm,
	model.IndexerQuery, model.IndexerHeadWeights, model.IndexerKey, model.IndexerKeyNorm, model.IndexerKeyNormBias,
	model.IndexerCompressorValue, model.IndexerCompressorGate, model.IndexerCompressorBias, model.IndexerCompressorNorm,
}

// chosenKeys queues one rank's indexer, and returns what lists the rows that each token sees, from the block's
// normed input and the query latent. That is absent if the attention is not sparse.
func (a *attention) chosenKeys(view rankview.Share) func(x, latent matrix) matrix {
	if !a.IsSparse() {
		return func(_, _ matrix) matrix { return matrix{} }
	}
	device, choose := a.sparse(), func(_, _ matrix) {}
	if !a.Indexer.Shared {
		width := a.Indexer.HeadDim
		rotate := func(x kernels.Heads) { a.Rotate(x.Part(0, a.Rope.Dim), a.cos, a.sin, a.Indexer.Interleaved) }
		project := a.projection(view, model.IndexerKey, "", width, a.spec.Hidden)
		norm := a.vector(view[model.IndexerKeyNorm], model.IndexerKeyNorm, width)
		bias := a.vector(view[model.IndexerKeyNormBias], model.IndexerKeyNormBias, width)
		choose = a.indexer(view, rotate, func(x matrix) matrix {
			keys := project.product(x)
			device.LayerNorm(keys, a.uploadRow(norm), a.uploadRow(bias), float32(a.Indexer.NormEps))
			rotate(keys.Heads(1, width))
			return keys
		})
	}
	return func(x, latent matrix) matrix {
		choose(x, latent)
		return a.uploadLists(x.Rows, func(token int) []int { return offset(a.selected(token), token-token%a.length) })
	}
}

// indexer queues the queries of an indexer whose keys are already queued. What it returns sets side.selection.
//
// The scores are judged, and then every rank of both sides takes the keys that A chose: rounding noise
// would flip a close choice, and swamp the error of the attention.
func (a *attention) indexer(view rankview.Share, rotate func(kernels.Heads), keysOf func(x matrix) matrix) func(x, latent matrix) {
	device, heads, width := a.sparse(), a.Indexer.Heads, a.Indexer.HeadDim
	query := a.projection(view, model.IndexerQuery, "", heads*width, a.QueryRank())
	weights := a.projection(view, model.IndexerHeadWeights, "", heads, a.spec.Hidden)
	return func(x, latent matrix) {
		defer a.scope()()
		keys := keysOf(x)
		q, scores := query.product(latent).Heads(heads, width), a.matrix(x.Rows, keys.Rows/(x.Rows/a.length))
		rotate(q)
		device.IndexScores(scores, q, keys, weights.product(x), a.length)
		onHost := a.download(scores)
		a.probes.see("indexer", indexerRoles, onHost)
		if a.selection = a.probes.chosen; a.probes.topK != a.Indexer.TopK {
			best := a.matrix(x.Rows, min(a.Indexer.TopK, scores.Cols))
			device.BestKeys(best, scores, a.length, max(a.Compressed.Pool, 1))
			a.selection = a.selectionOf(a.download(best), onHost)
		}
		if a.probes.chosen == nil {
			a.probes.chosen, a.probes.topK = a.selection, a.Indexer.TopK
		}
	}
}

// selectionOf reads the lists of each token's best keys.
func (a *attention) selectionOf(best, scores table) selection {
	chosen := make(selection, best.Rows())
	for token := range chosen {
		visible := a.keysBefore(token)
		if chosen[token] = recording.Integers(best.Row(token)[:min(visible, best.Cols)]); visible > best.Cols {
			chosen[token] = a.probes.settleTies(token, scores.Row(token)[:visible], chosen[token])
		}
	}
	return chosen
}

// settleTies returns the recording's choice for a token, unless the scores rule that out. Then it returns best.
// Ties are common: every key for which all heads' products are negative scores 0.
func (ps *probes) settleTies(token int, scores []float32, best []int) []int {
	if token >= ps.recorded.Rows() {
		return best
	}
	recorded := slices.Compact(slices.Sorted(slices.Values(recording.Integers(ps.recorded.Row(token)))))
	if len(recorded) != len(best) || recorded[0] < 0 || recorded[len(recorded)-1] >= len(scores) {
		return best
	}
	least := scores[slices.MinFunc(best, func(i, j int) int { return cmp.Compare(scores[i], scores[j]) })]
	margin := ps.margin * max(slices.Max(scores), -slices.Min(scores))
	for key, score := range scores {
		if _, chosen := slices.BinarySearch(recorded, key); chosen && score < least-margin || !chosen && score > least+margin {
			return best
		}
	}
	return recorded
}

// keysBefore counts the tokens of a token's sequence up to it, or the whole pools of them.
func (a *attention) keysBefore(token int) int {
	return (token%a.length + 1) / max(a.Compressed.Pool, 1)
}

// selected returns a token's keys. B's own stream repeats A's tokens, and so takes their keys.
func (s *side) selected(token int) []int { return s.selection[token%len(s.selection)] }

func span(first, n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = first + i
	}
	return numbers
}

func offset(numbers []int, by int) []int {
	moved := make([]int, len(numbers))
	for i, n := range numbers {
		moved[i] = n + by
	}
	return moved
}

// uploadLists returns a matrix of lists of rows.
func (m *device) uploadLists(count int, list func(i int) []int) matrix {
	all := make(selection, count)
	for i := range all {
		all[i] = list(i)
	}
	return m.upload(all.table())
}

// table ends the shorter lists in -1.
func (s selection) table() table {
	longest := 1
	for _, keys := range s {
		longest = max(longest, len(keys))
	}
	t := table{Values: slices.Repeat([]float32{-1}, len(s)*longest), Cols: longest}
	for i, keys := range s {
		copy(t.Row(i), recording.Floats(keys))
	}
	return t
}
