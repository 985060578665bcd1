package verify

import (
	"math"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
)

// attention is what all tensor ranks of an attention block have in common.
type attention struct {
	*side
	model.Attention
	length   int // of a sequence
	adjacent bool
	cos, sin matrix
}

// attention returns the block with the norm before it, for sequences of a length.
func (s *side) attention(spec model.Attention, view Sublayer, length int) block {
	a := &attention{side: s, Attention: spec, length: length, adjacent: view.Pairing.adjacent(spec.Rope)}
	if len(view.Attention) == 0 {
		s.failf("no rank holds the attention")
	}
	prepare := a.grouped
	if spec.IsLatent() {
		prepare = a.latent
	}
	run := prepare(view.Attention)
	return func(dst, x matrix) {
		defer s.scope()()
		cos, sin := ropeTables(spec.Rope, length)
		a.cos, a.sin = s.upload(cos), s.upload(sin)
		run(dst, x)
	}
}

func (p Pairing) adjacent(rope model.Rope) bool {
	return p == PairAdjacent || p == PairAsSpec && rope.Interleaved
}

// rotate turns the channels of each head from first on.
func (a *attention) rotate(x kernels.Heads, first int) {
	if a.Rope.Dim > 0 {
		a.Rotate(x.Part(first, a.Rope.Dim), a.cos, a.sin, a.adjacent)
	}
}

// attend adds one rank's output to dst.
func (a *attention) attend(dst matrix, in kernels.Attention, scale float64, output *stack) {
	in.Length, in.Window, in.Chunk = a.length, a.Window, a.Chunk
	in.Scale = float32(scale / math.Sqrt(float64(a.HeadDim)))
	mixed := a.matrix(dst.Rows, in.Q.Count*in.V.Width)
	a.Attend(mixed.Heads(in.Q.Count, in.V.Width), in)
	output.addProduct(dst, mixed, matrix{})
}

// groupedRank is one tensor rank of grouped-query attention.
type groupedRank struct {
	norm, queryNorm, keyNorm, sinks []float32
	query, key, value, output       *stack
	heads, keyHeads                 int
	// firstHead and firstKeyHead count the heads of the ranks before this one.
	firstHead, firstKeyHead int
}

// grouped projects on all ranks before any attends, since a QK norm may span them.
func (a *attention) grouped(views []Attention) block {
	ranks := make([]groupedRank, len(views))
	heads, keyHeads := 0, 0
	for i, view := range views {
		ranks[i] = a.groupedRank(view)
		ranks[i].firstHead, ranks[i].firstKeyHead = heads, keyHeads
		heads, keyHeads = heads+ranks[i].heads, keyHeads+ranks[i].keyHeads
	}
	for i, view := range views {
		ranks[i].output = a.linear(view.Output, view.OutputBias, model.Output, a.spec.Hidden, ranks[i].heads*a.HeadDim)
	}
	return func(dst, x matrix) {
		q, k, v := a.matrix(x.Rows, heads*a.HeadDim), a.matrix(x.Rows, keyHeads*a.HeadDim), a.matrix(x.Rows, keyHeads*a.HeadDim)
		var queryNorm, keyNorm []float32
		for _, rank := range ranks {
			a.project(rank, a.headsOf(rank, q, k, v), x)
			queryNorm, keyNorm = append(queryNorm, rank.queryNorm...), append(keyNorm, rank.keyNorm...)
		}
		if a.QKNorm == model.QKNormAllHeads {
			// Key heads that several ranks repeat are all repeated alike, which leaves their mean square as it is.
			q, k = a.normalised(q, queryNorm, a.spec.NormEps), a.normalised(k, keyNorm, a.spec.NormEps)
		}
		a.position(q.Heads(heads, a.HeadDim), k.Heads(keyHeads, a.HeadDim), v)
		for _, rank := range ranks {
			in := a.headsOf(rank, q, k, v)
			in.Sinks = a.uploadRow(rank.sinks)
			a.attend(dst, in, 1, rank.output)
		}
	}
}

func (a *attention) groupedRank(view Attention) groupedRank {
	heads, keyHeads, hidden := view.Query.Len(0)/a.HeadDim, view.Key.Len(0)/a.HeadDim, a.spec.Hidden
	queries, keys := heads*a.HeadDim, keyHeads*a.HeadDim
	rank := groupedRank{
		heads: heads, keyHeads: keyHeads,
		norm:  a.vector(view.Norm, model.AttentionNorm, hidden),
		sinks: a.optional(view.Sinks, model.Sinks, heads),
		query: a.linear(view.Query, view.QueryBias, model.Query, queries, hidden),
		key:   a.linear(view.Key, view.KeyBias, model.Key, keys, hidden),
		value: a.linear(view.Value, view.ValueBias, model.Value, keys, hidden),
	}
	if keyHeads == 0 || heads%keyHeads != 0 {
		a.failf("%v: a rank has %d query heads for %d key heads", view.Query, heads, keyHeads)
	}
	if a.QKNorm == model.QKNormPerHead {
		queries, keys = a.HeadDim, a.HeadDim
	}
	if a.QKNorm == model.QKNormPerHead || a.QKNorm == model.QKNormAllHeads {
		rank.queryNorm, rank.keyNorm = a.vector(view.QueryNorm, model.QueryNorm, queries), a.vector(view.KeyNorm, model.KeyNorm, keys)
	}
	return rank
}

// headsOf returns a rank's columns of the queries, keys and values of all ranks.
func (a *attention) headsOf(rank groupedRank, q, k, v matrix) kernels.Attention {
	cut := func(m matrix, first, n int) kernels.Heads {
		return m.ColRange(first*a.HeadDim, n*a.HeadDim).Heads(n, a.HeadDim)
	}
	return kernels.Attention{
		Q: cut(q, rank.firstHead, rank.heads), K: cut(k, rank.firstKeyHead, rank.keyHeads), V: cut(v, rank.firstKeyHead, rank.keyHeads),
	}
}

func (a *attention) project(rank groupedRank, dst kernels.Attention, x matrix) {
	defer a.scope()()
	x = a.normalised(x, rank.norm, a.spec.NormEps)
	rank.query.addProduct(dst.Q.Matrix, x, matrix{})
	rank.key.addProduct(dst.K.Matrix, x, matrix{})
	rank.value.addProduct(dst.V.Matrix, x, matrix{})
	if a.QKNorm == model.QKNormPerHead {
		a.RMSNorm(dst.Q, dst.Q, a.uploadRow(rank.queryNorm), float32(a.spec.NormEps))
		a.RMSNorm(dst.K, dst.K, a.uploadRow(rank.keyNorm), float32(a.spec.NormEps))
	}
}

// position does all that lies between the QK norm and the attention itself.
func (a *attention) position(q, k kernels.Heads, v matrix) {
	if a.ClipQKV > 0 {
		for _, m := range []matrix{q.Matrix, k.Matrix, v} {
			a.Clamp(m, float32(a.ClipQKV))
		}
	}
	for _, heads := range []kernels.Heads{q, k} {
		a.rotate(heads, 0)
		if a.QKNorm == model.QKNormWeightless {
			a.RMSNorm(heads, heads, matrix{}, float32(a.spec.NormEps))
		}
	}
	if t := a.Temperature; t.Scale != 0 {
		scales := make([]float32, q.Rows)
		for i := range scales {
			scales[i] = float32(1 + t.Scale*math.Log1p(math.Floor(float64(i%a.length+1)/t.Floor)))
		}
		a.ScaleRows(q.Matrix, a.upload(table{scales, 1}))
	}
}

// latent runs each rank whole, on its own copies of the down projections.
func (a *attention) latent(views []Attention) block {
	ranks := make([]block, len(views))
	for i, view := range views {
		ranks[i] = a.latentRank(view)
	}
	return func(dst, x matrix) {
		for _, rank := range ranks {
			rank(dst, x)
		}
	}
}

func (a *attention) latentRank(view Attention) block {
	hidden, rank, plain := a.spec.Hidden, a.Latent.KVRank, a.HeadDim-a.Rope.Dim
	heads, keyAndValue := view.Query.Len(0)/a.HeadDim, plain+a.Latent.ValueDim
	norm := a.vector(view.Norm, model.AttentionNorm, hidden)
	query := a.latentQuery(view, heads)
	down := a.linear(view.KVDown, Weight{}, model.KVDown, rank+a.Rope.Dim, hidden)
	latentNorm := a.vector(view.KVLatentNorm, model.KVLatentNorm, rank)
	up := a.linear(view.KVUp, Weight{}, model.KVUp, heads*keyAndValue, rank)
	output := a.linear(view.Output, view.OutputBias, model.Output, hidden, heads*a.Latent.ValueDim)

	scale := math.Pow(yarnGain(a.Rope.Scaling.Factor, a.Rope.Scaling.MscaleAllDim), 2)
	if a.Latent.Rescale {
		scale *= math.Sqrt(float64(hidden) / float64(a.Latent.QRank))
		for i := range latentNorm {
			latentNorm[i] *= float32(math.Sqrt(float64(hidden) / float64(rank)))
		}
	}
	return func(dst, x matrix) {
		defer a.scope()()
		x = a.normalised(x, norm, a.spec.NormEps)
		q, compressed := query(x).Heads(heads, a.HeadDim), down.product(x)
		kv := up.product(a.normalised(compressed.ColRange(0, rank), latentNorm, a.Latent.NormEps)).Heads(heads, keyAndValue)
		sharedKey := compressed.ColRange(rank, a.Rope.Dim)
		a.rotate(q, plain)
		a.rotate(sharedKey.Heads(1, a.Rope.Dim), 0)
		a.attend(dst, kernels.Attention{Q: q, K: kv.Part(0, plain), V: kv.Part(plain, a.Latent.ValueDim), SharedKey: sharedKey}, scale, output)
	}
}

func (a *attention) latentQuery(view Attention, heads int) func(x matrix) matrix {
	rank := a.Latent.QRank
	if rank == 0 {
		return a.linear(view.Query, view.QueryBias, model.Query, heads*a.HeadDim, a.spec.Hidden).product
	}
	down := a.linear(view.QueryDown, Weight{}, model.QueryDown, rank, a.spec.Hidden)
	norm := a.vector(view.QueryLatentNorm, model.QueryLatentNorm, rank)
	up := a.linear(view.Query, view.QueryBias, model.Query, heads*a.HeadDim, rank)
	return func(x matrix) matrix { return up.product(a.normalised(down.product(x), norm, a.Latent.NormEps)) }
}
