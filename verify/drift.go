package verify

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// judgeDrift judges B's own logits against A's, and reports whether they pass.
//
// A deep model can amplify rounding without bound, and a fault that is too small for its block's
// tolerance just as well. The size of the drift cannot tell the two apart, but the weights can: if both
// sides' ranks compute with the same ones, only the order of their sums differs.
func (p *pass) judgeDrift(err Measure) (ok bool) {
	if err.within(p.limits.logits) || p.AllowRerouting && err.finite() {
		return true
	}
	place := Finding{Check: CheckLogits, Block: blockLogits, Message: differsBy(err, p.limits.logits)}
	switch {
	case p.broken:
		return false
	case !err.finite() || len(p.report.Findings) > 0:
	case p.Cast != 0 || zeroExperts(p.spec()) != zeroExperts(p.last().spec):
		// The weights differ on purpose, and the tensors check has held them to the edit.
		ok = p.runs(CheckTensors)
	default:
		block, suspects := p.firstUnequalBlock()
		if ok = suspects == nil; !ok {
			block = p.diagnose(block, suspects)
			place.File, place.Tensor = block.File, block.Tensor
			place.Cause = fmt.Sprintf("%s is within its tolerance, but its weights or settings differ; %s", block.Place(), block.Cause)
		}
	}
	if ok {
		p.report.warnf("the logits drift by %v although every block agrees on the same input: this model amplifies rounding", err)
	} else {
		p.report.add(place)
	}
	return ok
}

// firstUnequalBlock reads both sides' weights again, as their ranks hold them. It returns no suspects if all are equal.
func (p *pass) firstUnequalBlock() (Finding, []suspect) {
	for layer := range len(p.spec().Layers) + 1 {
		places, a := p.suspectsIn(p.sides[0], layer)
		_, b := p.suspectsIn(p.sides[1], layer)
		var all []*comparison
		var owners []int
		for i := range a {
			pairs, alike := pairParts(a[i], b[i])
			if !alike {
				return places[i], []suspect{a[i], b[i]}
			}
			all, owners = append(all, pairs...), append(owners, slices.Repeat([]int{i}, len(pairs))...)
		}
		if _, err := p.compareAll(p.loader.ctx, all, nil); err != nil {
			p.loader.fail(err)
			break
		}
		if n := slices.IndexFunc(all, func(c *comparison) bool { return c.result.Count > 0 }); n >= 0 {
			return places[owners[n]], []suspect{a[owners[n]], b[owners[n]]}
		}
	}
	return Finding{}, nil
}

// pairParts pairs each of B's weights, and each replica on either side, with A's weight in that role.
func pairParts(a, b suspect) (pairs []*comparison, alike bool) {
	for _, got := range slices.Concat(b.parts, a.replicas, b.replicas) {
		i := slices.IndexFunc(a.parts, func(want part) bool { return want.role == got.role && want.weight.shape.Equal(got.weight.shape) })
		if i < 0 {
			return nil, false
		}
		pairs = append(pairs, &comparison{want: a.parts[i].weight, got: got.weight, box: tensor.Whole(got.weight.shape)})
	}
	return pairs, a.settings == b.settings && len(a.parts) == len(b.parts)
}

// suspectsIn lists the blocks of a layer, or after the last layer the embedding and the head.
func (p *pass) suspectsIn(s *side, layer int) (places []Finding, suspects []suspect) {
	add := func(place Finding, block suspect) { places, suspects = append(places, place), append(suspects, block) }
	if layer == len(s.spec.Layers) {
		add(Finding{Block: blockEmbedding}, s.outerSuspect(model.Embedding, p.vocabulary()))
		add(Finding{Block: blockHead}, s.outerSuspect(model.Head, p.vocabulary()))
		return places, suspects
	}
	view, err := s.Ranks.Layer(layer)
	if err != nil {
		s.failf("%w", err)
	}
	spec := s.spec.Layers[layer]
	for _, sublayer := range view.Sublayers {
		add(Finding{Layer: &layer, Block: blockAttention}, attentionSuspect(spec.Attention, s.spec.NormEps, sublayer))
		add(Finding{Layer: &layer, Block: blockNorm}, normSuspect(sublayer.MLPNorm, s.spec.NormEps))
		add(Finding{Layer: &layer, Block: blockDense}, mlpSuspect(sublayer.Dense))
	}
	moe := &moeBlock{MoE: spec.MoE, view: view.MoE}
	add(Finding{Layer: &layer, Block: blockRouter}, routerSuspect(moe))
	add(Finding{Layer: &layer, Block: blockShared}, sharedSuspect(moe))
	for e := range spec.MoE.Experts {
		add(Finding{Layer: &layer, Block: blockMoE, Expert: &e}, expertSuspect(moe, e))
	}
	return places, suspects
}

// followRecordedStream holds the stream after a layer against the recording, and goes on from the
// recorded one. So no error is carried into the next layer, however deep the model.
func (p *pass) followRecordedStream(result *LayerResult) {
	stream := p.stream.RowRange(0, p.tokens)
	if p.dump != nil {
		p.dump.streams[result.Layer] = p.download(stream)
	}
	if len(p.recordedIDs()) == 0 || p.expect.streams[result.Layer].cols == 0 {
		return
	}
	recorded := p.expect.streams[result.Layer]
	// Every token counts alike, since a few may have far larger activations than the rest.
	var d distance
	for _, token := range p.rowDistances(p.upload(recorded), stream) {
		d.add(distance{float64(token.error() * token.error()), 1})
	}
	p.judgeRecorded(Finding{Check: CheckLogits, Layer: &result.Layer, Block: blockRecordedLayer}, &result.Blocks, []distance{d}, p.limits.recorded)
	p.Upload(stream, recorded.values)
}
