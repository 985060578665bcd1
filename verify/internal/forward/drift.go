package forward

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify/internal/compare"
	"github.com/moeckpt/moeckpt/verify/internal/diagnose"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// judgeDrift judges B's own logits, or its activations at the end of a share, against A's, and reports whether they pass.
//
// A deep model can amplify rounding without bound, and a fault that is too small for its block's
// tolerance just as well. The size of the drift cannot tell the two apart, but the weights can: if both
// sides' ranks compute with the same ones, only the order of their sums differs.
func (p *pass) judgeDrift(place outcome.Finding, err outcome.Measure) (ok bool) {
	if err.Within(p.Limits.Logits) || p.AllowRerouting && err.Finite() {
		return true
	}
	place.Message = outcome.Exceeds(err, p.Limits.Logits)
	switch {
	case p.broken:
		return false
	case !err.Finite() || len(p.Log.Findings) > 0 || p.Tensors.Doubts():
	case p.Rounded || rankview.ZeroExperts(p.spec()) != rankview.ZeroExperts(p.last().spec):
		// The weights differ on purpose, and the tensors check holds them to the edit.
		ok = p.Tensors != nil
	default:
		unequal := p.firstUnequalBlock()
		if ok = unequal == nil; !ok {
			found := p.diagnose(unequal[0].place, unequal)
			place.File, place.Tensor = found.File, found.Tensor
			place.Cause = fmt.Sprintf("%s is within its tolerance, but its weights or settings differ; %s", found.Place(), found.Cause)
		}
	}
	if !ok {
		p.Log.Add(place)
		return false
	}
	what := "the logits"
	if place.Layer != nil {
		what = fmt.Sprint("the activations after layer ", *place.Layer)
	}
	p.Log.Warnf("%s drift by %v although every block agrees on the same input: this model amplifies rounding", what, err)
	return true
}

// firstUnequalBlock reads the share's weights again, as each side's ranks hold them. It returns nil if all are equal.
func (p *pass) firstUnequalBlock() []located {
	for layer := range p.spec().Layers {
		if !p.Share.HasLayer(layer) {
			continue
		}
		if unequal := p.firstUnequal(p.sides[0].inputsIn(layer), p.sides[1].inputsIn(layer)); unequal != nil {
			return unequal
		}
	}
	embedding, head := p.outerInputs(model.Embedding), p.outerInputs(model.Head)
	outer := func(i int) (all []located) {
		if p.Share.HasEmbedding() {
			all = append(all, embedding[i])
		}
		if p.Share.HasHead() {
			all = append(all, p.sides[i].finalCollapse().inputs(p.sides[i].spec), head[i])
		}
		return all
	}
	return p.firstUnequal(outer(0), outer(1))
}

func (s *side) inputsIn(layer int) (all []located) {
	for _, b := range s.blocks(layer) {
		if s.spec.Streams() > 1 {
			all = append(all, b.connection().inputs(s.spec))
		}
		if b.normedApart() {
			all = append(all, b.normInputs())
		}
		all = append(all, b.allInputs()...)
	}
	return all
}

// firstUnequal compares each of B's weights, and each replica on either side, with A's weight in that role.
func (p *pass) firstUnequal(as, bs []located) []located {
	var pairs [][2]shard.Value
	var owners [][]located
	for i := range min(len(as), len(bs)) {
		a, b := as[i], bs[i]
		if a.Settings != b.Settings || len(a.Parts) != len(b.Parts) {
			return []located{a, b}
		}
		for _, got := range slices.Concat(b.Parts, a.Replicas, b.Replicas) {
			n := slices.IndexFunc(a.Parts, func(want diagnose.Part) bool {
				return want.Role == got.Role && want.Weight.Shape().Equal(got.Weight.Shape())
			})
			if n < 0 {
				return []located{a, b}
			}
			pairs, owners = append(pairs, [2]shard.Value{a.Parts[n].Weight, got.Weight}), append(owners, []located{a, b})
		}
	}
	first, err := compare.FirstUnequal(p.ctx, p.CompareJobs, pairs)
	if err != nil {
		p.loader.Fail(err)
	} else if first >= 0 {
		return owners[first]
	}
	return nil
}

// followRecordedStream holds the stream after a layer against the recording, and goes on from the
// recorded one. So no error is carried into the next layer, however deep the model.
func (p *pass) followRecordedStream(result *outcome.Layer) {
	stream := p.stream.RowRange(0, p.Tokens)
	if p.result.Recording != nil {
		p.result.Recording.Streams[result.Layer] = p.download(stream)
	}
	if len(p.recordedIDs()) == 0 || p.Expect.Streams[result.Layer].Cols == 0 {
		return
	}
	recorded := p.Expect.Streams[result.Layer]
	// Every token counts alike, since a few may have far larger activations than the rest.
	var d outcome.Distance
	for _, token := range p.rowDistances(p.upload(recorded), stream) {
		d.Add(outcome.Distance{Gap: float64(token.Relative() * token.Relative()), Norm: 1})
	}
	p.judgeRecorded(outcome.Finding{Check: outcome.Logits, Layer: &result.Layer, Block: outcome.RecordedLayer}, &result.Blocks, []outcome.Distance{d}, p.Limits.Recorded)
	p.Upload(stream, recorded.Values)
}
