package forward

import (
	"errors"
	"maps"
	"math"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func init() { kinds[model.AttentionBlock] = attentionKind((*attention).grouped) }

// attentionKind is what all kinds of attention with RoPE have in common. prepare queues the ranks' weights.
func attentionKind(prepare func(*attention, []rankview.Share) computation) kind {
	return kind{
		name: "attention",
		prepare: func(s *side, b block) computation {
			a := &attention{side: s, Attention: b.settings().Attention, adjacent: b.Adjacent, probes: b.probes}
			run := prepare(a, b.Ranks)
			return func(dst, x matrix) {
				defer s.scope()()
				cos, sin := ropeTables(a.Rope, s.length)
				a.holdStill(cos, sin)
				a.cos, a.sin = s.upload(cos), s.upload(sin)
				run(dst, x)
			}
		},
		inputs: attentionInputs,
		obstacle: func(l *model.Layer) error {
			if l.Attention.Bidirectional {
				return errors.New("its attention is bidirectional (is_causal is false), and the forward pass has only causal attention")
			}
			return checkRope(l.Attention.Rope)
		},
		reach: func(l *model.Layer) []int {
			return []int{l.Attention.Window, l.Attention.Chunk, int(l.Attention.Temperature.Floor)}
		},
	}
}

// attention is what all tensor ranks of an attention block have in common.
type attention struct {
	*side
	model.Attention
	adjacent bool
	cos, sin matrix
	probes   *probes
	// chosen lists the rows that each token sees on the rank at work. It is absent unless the attention is sparse.
	chosen matrix
}

// rotate turns the channels of each head from first on.
func (a *attention) rotate(x kernels.Heads, first int) {
	if a.Rope.Dim > 0 {
		a.Rotate(x.Part(first, a.Rope.Dim), a.cos, a.sin, a.adjacent)
	}
}

// attend adds one rank's output to dst.
func (a *attention) attend(dst matrix, in kernels.Attention, scale float64, output *stack) {
	output.addProduct(dst, a.mixed(in, scale), matrix{})
}

// mixed returns the outputs of one rank's heads.
func (a *attention) mixed(in kernels.Attention, scale float64) matrix {
	in.Length, in.Window, in.Chunk = a.length, a.Window, a.Chunk
	in.Scale = float32(scale / math.Sqrt(float64(a.HeadDim)))
	mixed := a.matrix(in.Q.Rows, in.Q.Count*in.V.Width)
	if heads := mixed.Heads(in.Q.Count, in.V.Width); a.chosen.Absent() {
		a.Attend(heads, in)
	} else {
		a.sparse().AttendChosen(heads, in, a.chosen)
	}
	return mixed
}

// groupedRank is one tensor rank of grouped-query attention.
type groupedRank struct {
	norm, queryNorm, keyNorm, sinks []float32
	query, gate, key, value, output *stack
	heads, keyHeads                 int
	// firstHead and firstKeyHead count the heads of the ranks before this one.
	firstHead, firstKeyHead int
}

// grouped projects on all ranks before any attends, since a QK norm may span them.
func (a *attention) grouped(views []rankview.Share) computation {
	ranks := make([]groupedRank, len(views))
	heads, keyHeads := 0, 0
	for i, view := range views {
		ranks[i] = a.groupedRank(view)
		ranks[i].firstHead, ranks[i].firstKeyHead = heads, keyHeads
		heads, keyHeads = heads+ranks[i].heads, keyHeads+ranks[i].keyHeads
	}
	for i, view := range views {
		ranks[i].output = a.projection(view, model.Output, model.OutputBias, a.spec.Hidden, ranks[i].heads*a.ValueDim())
	}
	return func(dst, x matrix) {
		q, k, v := a.matrix(x.Rows, heads*a.HeadDim), a.matrix(x.Rows, keyHeads*a.HeadDim), a.matrix(x.Rows, keyHeads*a.ValueDim())
		var queryNorm, keyNorm []float32
		gates := make([]matrix, len(ranks))
		for i, rank := range ranks {
			if a.Gated {
				gates[i] = a.matrix(x.Rows, rank.heads*a.HeadDim)
			}
			a.project(rank, a.headsOf(rank, q, k, v), gates[i], x)
			queryNorm, keyNorm = append(queryNorm, rank.queryNorm...), append(keyNorm, rank.keyNorm...)
		}
		if a.QKNorm == model.QKNormAllHeads {
			// Key heads that several ranks repeat are all repeated alike, which leaves their mean square as it is.
			q, k = a.normalised(q, queryNorm, a.spec.NormEps), a.normalised(k, keyNorm, a.spec.NormEps)
		}
		a.position(q.Heads(heads, a.HeadDim), k.Heads(keyHeads, a.HeadDim), v)
		a.treatValues(v.Heads(keyHeads, a.ValueDim()))
		for i, rank := range ranks {
			in := a.headsOf(rank, q, k, v)
			in.Sinks = a.uploadRow(rank.sinks)
			mixed := a.mixed(in, a.scoreScale())
			if a.Gated {
				a.Activate(mixed, gates[i], mixed, kernels.Activation{Kind: kernels.Sigmoid})
			}
			rank.output.addProduct(dst, mixed, matrix{})
		}
	}
}

func (a *attention) groupedRank(view rankview.Share) groupedRank {
	if a.Gated {
		view = a.gatesApart(view)
	}
	heads, keyHeads, hidden := view[model.Query].Len(0)/a.HeadDim, view[model.Key].Len(0)/a.HeadDim, a.spec.Hidden
	queries, keys := heads*a.HeadDim, keyHeads*a.HeadDim
	value := model.Value
	if a.Hybrid.ValueFromKey {
		value = model.Key
	}
	rank := groupedRank{
		heads: heads, keyHeads: keyHeads,
		norm:  a.vector(view[model.AttentionNorm], model.AttentionNorm, hidden),
		sinks: a.optional(view[model.Sinks], model.Sinks, heads),
		query: a.projection(view, model.Query, model.QueryBias, queries, hidden),
		key:   a.projection(view, model.Key, model.KeyBias, keys, hidden),
		value: a.projection(view, value, model.ValueBias, keyHeads*a.ValueDim(), hidden),
	}
	if a.Gated {
		rank.gate = a.projection(view, attentionGate, attentionGateBias, queries, hidden)
	}
	if keyHeads == 0 || heads%keyHeads != 0 {
		a.failf("%v: a rank has %d query heads for %d key heads", view[model.Query], heads, keyHeads)
	}
	if a.QKNorm == model.QKNormPerHead {
		queries, keys = a.HeadDim, a.HeadDim
	}
	if a.QKNorm == model.QKNormPerHead || a.QKNorm == model.QKNormAllHeads {
		rank.queryNorm, rank.keyNorm = a.vector(view[model.QueryNorm], model.QueryNorm, queries), a.vector(view[model.KeyNorm], model.KeyNorm, keys)
	}
	return rank
}

// The rows of a gated Query and QueryBias that gatesApart takes out.
const attentionGate, attentionGateBias model.Role = "attention gate", "attention gate bias"

func (a *attention) gatesApart(view rankview.Share) rankview.Share {
	view = maps.Clone(view)
	for query, gate := range map[model.Role]model.Role{model.Query: attentionGate, model.QueryBias: attentionGateBias} {
		var halves [2][]rankview.Weight
		for i := range max(view[query].Len(0)/a.HeadDim, 2) {
			halves[i%2] = append(halves[i%2], view[query].Narrow(0, i*a.HeadDim, a.HeadDim))
		}
		view[query], view[gate] = rankview.Join(0, halves[0]...), rankview.Join(0, halves[1]...)
	}
	return view
}

// headsOf returns a rank's columns of the queries, keys and values of all ranks.
func (a *attention) headsOf(rank groupedRank, q, k, v matrix) kernels.Attention {
	cut := func(m matrix, first, n, width int) kernels.Heads {
		return m.ColRange(first*width, n*width).Heads(n, width)
	}
	return kernels.Attention{
		Q: cut(q, rank.firstHead, rank.heads, a.HeadDim), K: cut(k, rank.firstKeyHead, rank.keyHeads, a.HeadDim),
		V: cut(v, rank.firstKeyHead, rank.keyHeads, a.ValueDim()),
	}
}

func (a *attention) project(rank groupedRank, dst kernels.Attention, gate, x matrix) {
	defer a.scope()()
	x = a.normalised(x, rank.norm, a.spec.NormEps)
	rank.query.addProduct(dst.Q.Matrix, x, matrix{})
	rank.key.addProduct(dst.K.Matrix, x, matrix{})
	rank.value.addProduct(dst.V.Matrix, x, matrix{})
	if a.Gated {
		rank.gate.addProduct(gate, x, matrix{})
	}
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
		a.ScaleRows(q.Matrix, a.upload(table{Values: scales, Cols: 1}))
	}
}

func attentionInputs(b block) []located {
	in := b.inputs(diagnose.StageAttention, model.OutputBias)
	if spec := b.settings().Attention; b.Adjacent != spec.Rope.Interleaved {
		publishedRopeOrder(in.Parts, spec)
		publishedRopeOrder(in.Replicas, spec)
	}
	return []located{in}
}

// publishedRopeOrder puts the rotated rows of each head back in the order that the Spec has.
func publishedRopeOrder(parts []diagnose.Part, spec model.Attention) {
	for i, p := range parts {
		width, first := spec.HeadDim, 0
		switch p.Role {
		case model.KVDown:
			width, first = p.Weight.Len(0), spec.Latent.KVRank
		case model.Query, model.Key, model.QueryBias, model.KeyBias, model.QueryNorm, model.KeyNorm:
			if spec.IsLatent() {
				first = spec.HeadDim - spec.Rope.Dim
			}
		default:
			continue
		}
		rows := make([]rankview.Weight, p.Weight.Len(0))
		for row := range rows {
			source := row
			if c, half := row%width-first, spec.Rope.Dim/2; c >= 0 && c < 2*half {
				stored := c%half*2 + c/half
				if spec.Rope.Interleaved {
					stored = c%2*half + c/2
				}
				source += stored - c
			}
			rows[row] = p.Weight.Narrow(0, source, 1)
		}
		parts[i].Weight = rankview.Join(0, rows...)
	}
}
