package forward

import (
	"math"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func init() { kinds[model.CompressedAttentionBlock] = indexedKind((*attention).compressed) }

var compressorRoles = []model.Role{model.AttentionNorm, model.CompressorValue, model.CompressorGate, model.CompressorBias, model.CompressorNorm}

func (a *attention) compressed(views []rankview.Share) computation {
	if len(views) > 1 {
		a.failf("compressed attention lies on %d tensor ranks, and the forward pass runs it on one", len(views))
	}
	view, device, hidden, eps := views[0], a.sparse(), a.spec.Hidden, a.spec.NormEps
	norm := a.vector(view[model.AttentionNorm], model.AttentionNorm, hidden)
	query := a.latentQuery(view, a.Heads, eps)
	keysOf := a.windowAndPools(view)
	sinks := a.vector(view[model.AttentionSinks], model.AttentionSinks, a.Heads)
	output := a.groupedOutput(view)
	return func(dst, x matrix) {
		x = a.normalised(x, norm, eps)
		queries, latent := query(x)
		q, mixed := queries.Heads(a.Heads, a.HeadDim), a.matrix(x.Rows, queries.Cols).Heads(a.Heads, a.HeadDim)
		a.RMSNorm(q, q, matrix{}, float32(eps))
		a.rotateLast(q, a.cos, a.sin)
		keys, chosen := keysOf(x, latent)
		device.AttendChosen(mixed, kernels.Attention{
			Q: q, K: keys, V: keys, Sinks: a.uploadRow(sinks), Scale: float32(1 / math.Sqrt(float64(a.HeadDim))),
		}, chosen)
		// The values are the rotated keys, so turning back leaves them at their distance from the query.
		back := a.matrix(a.sin.Rows, a.sin.Cols)
		a.Add(back, a.sin, -1)
		a.rotateLast(mixed, a.cos, back)
		output(dst, mixed.Matrix)
	}
}

func (a *attention) rotateLast(x kernels.Heads, cos, sin matrix) {
	a.Rotate(x.Part(x.Width-a.Rope.Dim, a.Rope.Dim), cos, sin, a.adjacent)
}

// windowAndPools returns what makes the keys, the tokens' and then the pools', and lists those that each token sees.
func (a *attention) windowAndPools(view rankview.Share) func(x, latent matrix) (keys kernels.Heads, chosen matrix) {
	project := a.projection(view, model.KVDown, "", a.HeadDim, a.spec.Hidden)
	norm := a.vector(view[model.KVLatentNorm], model.KVLatentNorm, a.HeadDim)
	var compress func(x matrix) matrix
	var choose func(x, latent matrix)
	if a.Compressed.Pool > 0 {
		compress = a.compressor(view, model.KeyCompressor(), a.HeadDim)
	}
	if a.HasIndexer() {
		rotate := func(q kernels.Heads) { a.rotateLast(q, a.cos, a.sin) }
		choose = a.indexer(view, rotate, a.compressor(view, model.IndexerCompressor(), a.Indexer.HeadDim))
	}
	return func(x, latent matrix) (kernels.Heads, matrix) {
		keys := a.normalised(project.product(x), norm, a.spec.NormEps)
		a.rotateLast(keys.Heads(1, a.HeadDim), a.cos, a.sin)
		if compress != nil {
			pooled := compress(x)
			a.probes.see("compressor", compressorRoles, a.download(pooled))
			keys = a.stacked(keys, pooled)
		}
		if choose != nil {
			choose(x, latent)
		}
		return keys.Heads(1, a.HeadDim), a.uploadLists(x.Rows, func(token int) []int {
			var pools []int
			if choose != nil {
				pools = a.selected(token)
			} else if compress != nil {
				pools = span(0, a.keysBefore(token))
			}
			seen := min(a.Window, token%a.length+1)
			return append(span(token+1-seen, seen), offset(pools, x.Rows+token/a.length*a.pools())...)
		})
	}
}

// pools counts the pools of a sequence. No token sees one that the sequence does not fill, but such pools
// are made too, from its first tokens again, so that every weight of a compressor shows in the shortest input.
func (a *attention) pools() int {
	return max(arith.CeilDiv(a.length, max(a.Compressed.Pool, 1)), a.Compressed.Overlap())
}

// compressor returns what makes a key of the given width for each pool of each sequence.
func (a *attention) compressor(view rankview.Share, roles model.Compressor, width int) func(x matrix) matrix {
	device, pool, overlap := a.sparse(), a.Compressed.Pool, a.Compressed.Overlap()
	value := a.projection(view, roles.Value, "", overlap*width, a.spec.Hidden)
	gate := a.projection(view, roles.Gate, "", overlap*width, a.spec.Hidden)
	bias := table{Values: make([]float32, pool*overlap*width), Cols: overlap * width}
	if w := view[roles.Bias]; a.fits(w, roles.Bias, pool, bias.Cols) {
		if err := w.Read(tensor.Whole(w.Shape()), kernels.FloatBlock(bias.Values, w.Shape())); err != nil {
			a.loader.Fail(err)
		}
	}
	norm := a.vector(view[roles.Norm], roles.Norm, width)

	// inParts puts the channels that serve the next pool, if any, above those that serve the token's own.
	inParts := func(m matrix) matrix {
		if overlap == 1 {
			return m
		}
		return a.stacked(m.ColRange(0, width), m.ColRange(width, width))
	}
	return func(x matrix) matrix {
		pools := a.pools()
		means := a.matrix(x.Rows/a.length*pools, width)
		members := a.uploadLists(means.Rows, func(i int) []int {
			rows := span((i%pools+1-overlap)*pool, overlap*pool)
			for place, position := range rows {
				if rows[place] = -1; position >= 0 {
					rows[place] = place/pool*x.Rows + i/pools*a.length + position%a.length
				}
			}
			return rows
		})
		values, gates := inParts(value.product(x)), inParts(gate.product(x))
		device.Pool(means, values, gates, inParts(a.upload(bias)), members)
		keys := a.normalised(means, norm, a.spec.NormEps)

		// A pool has the position of its first token.
		cos, sin := ropeTables(a.Rope, pools*pool)
		firsts := func(t table) matrix {
			return a.upload(table{Values: t.Values, Cols: pool * t.Cols}).ColRange(0, t.Cols)
		}
		a.rotateLast(keys.Heads(1, width), firsts(cos), firsts(sin))
		return keys
	}
}

// stacked returns the rows of top and then those of bottom.
func (m *device) stacked(top, bottom matrix) matrix {
	both := m.matrix(top.Rows+bottom.Rows, top.Cols)
	m.Add(both.RowRange(0, top.Rows), top, 1)
	m.Add(both.RowRange(top.Rows, bottom.Rows), bottom, 1)
	return both
}

// groupedOutput projects each group of heads by itself, and then all together.
func (a *attention) groupedOutput(view rankview.Share) computation {
	c := a.Compressed
	groups, width := make([]*stack, c.Groups), a.Heads*a.HeadDim/c.Groups
	for g := range groups {
		groups[g] = a.linear(view[model.GroupOutput].Chunk(0, g, c.Groups), rankview.Weight{}, model.GroupOutput, c.GroupRank, width)
	}
	output := a.projection(view, model.Output, "", a.spec.Hidden, c.Groups*c.GroupRank)
	return func(dst, x matrix) {
		inner := a.matrix(x.Rows, c.Groups*c.GroupRank)
		for g, group := range groups {
			group.addProduct(inner.ColRange(g*c.GroupRank, c.GroupRank), x.ColRange(g*width, width), matrix{})
		}
		output.addProduct(dst, inner, matrix{})
	}
}
