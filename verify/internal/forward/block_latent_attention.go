package forward

import (
	"math"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

func init() { kinds[model.LatentAttentionBlock] = attentionKind((*attention).latent) }

// latent runs each rank whole, on its own copies of the down projections.
func (a *attention) latent(views []rankview.Share) computation {
	ranks := make([]computation, len(views))
	for i, view := range views {
		ranks[i] = a.latentRank(view)
	}
	return func(dst, x matrix) {
		for _, rank := range ranks {
			rank(dst, x)
		}
	}
}

func (a *attention) latentRank(view rankview.Share) computation {
	hidden, rank, plain := a.spec.Hidden, a.Latent.KVRank, a.HeadDim-a.Rope.Dim
	heads, keyAndValue := view[model.Query].Len(0)/a.HeadDim, plain+a.Latent.ValueDim
	norm := a.vector(view[model.AttentionNorm], model.AttentionNorm, hidden)
	query := a.latentQuery(view, heads, a.Latent.NormEps)
	down := a.projection(view, model.KVDown, "", rank+a.Rope.Dim, hidden)
	latentNorm := a.vector(view[model.KVLatentNorm], model.KVLatentNorm, rank)
	up := a.projection(view, model.KVUp, "", heads*keyAndValue, rank)
	chosenKeys := a.chosenKeys(view)
	output := a.projection(view, model.Output, model.OutputBias, hidden, heads*a.Latent.ValueDim)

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
		queries, latent := query(x)
		q, compressed := queries.Heads(heads, a.HeadDim), down.product(x)
		kv := up.product(a.normalised(compressed.ColRange(0, rank), latentNorm, a.Latent.NormEps)).Heads(heads, keyAndValue)
		sharedKey := compressed.ColRange(rank, a.Rope.Dim)
		a.rotate(q, plain)
		a.rotate(sharedKey.Heads(1, a.Rope.Dim), 0)
		a.chosen = chosenKeys(x, latent)
		a.attend(dst, kernels.Attention{Q: q, K: kv.Part(0, plain), V: kv.Part(plain, a.Latent.ValueDim), SharedKey: sharedKey}, scale, output)
	}
}

// latentQuery returns what makes the queries, and the normed latent from which they come, if there is one.
func (a *attention) latentQuery(view rankview.Share, heads int, eps float64) func(x matrix) (queries, latent matrix) {
	rank := a.QueryRank()
	if rank == 0 {
		direct := a.projection(view, model.Query, model.QueryBias, heads*a.HeadDim, a.spec.Hidden)
		return func(x matrix) (matrix, matrix) { return direct.product(x), matrix{} }
	}
	down := a.projection(view, model.QueryDown, "", rank, a.spec.Hidden)
	norm := a.vector(view[model.QueryLatentNorm], model.QueryLatentNorm, rank)
	up := a.projection(view, model.Query, model.QueryBias, heads*a.HeadDim, rank)
	return func(x matrix) (matrix, matrix) {
		latent := a.normalised(down.product(x), norm, eps)
		return up.product(latent), latent
	}
}
