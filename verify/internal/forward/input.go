package forward

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

// chooseInput takes the tokens from the recording if it has any, and else from the seed.
func (p *pass) chooseInput() error {
	if p.Expect != nil {
		if err := p.checkRecording(); err != nil {
			return fmt.Errorf("%s: %w", p.Expect.Path, err)
		}
	}
	if p.ids = p.recordedIDs(); len(p.ids) == 0 && p.Logits {
		p.ids = p.randomIDs()
	}
	if p.Record {
		p.result.Recording = recording.New()
		p.result.Recording.IDs, p.result.Recording.Length = p.ids, p.length
	}
	return nil
}

// checkRecording refuses a recording that the model cannot be run on.
func (p *pass) checkRecording() error {
	spec := p.spec()
	for _, id := range p.Expect.IDs {
		if p.Logits && (id < 0 || id >= p.vocabulary()) {
			return fmt.Errorf("input_ids has the token %d; the vocabulary has 0 to %d", id, p.vocabulary()-1)
		}
	}
	for _, layer := range slices.Sorted(maps.Keys(p.Expect.MoE)) {
		if layer >= p.depth() && p.Expect.MTPLogits.Cols > 0 {
			continue // an MTP layer that was dropped
		}
		if layer >= len(spec.Layers)+len(spec.MTP) || spec.Layer(layer).MoE.Experts == 0 {
			return fmt.Errorf("it has layers.%d.moe.input, but layer %d of %s has no MoE block", layer, layer, p.A.Name)
		}
		if width := p.Expect.MoE[layer].Input.Cols; width != spec.Hidden {
			return fmt.Errorf("layers.%d.moe.input is %d wide, but the hidden size of %s is %d", layer, width, p.A.Name, spec.Hidden)
		}
	}
	for _, layer := range slices.Sorted(maps.Keys(p.Expect.Streams)) {
		if t := p.Expect.Streams[layer]; t.Rows() != len(p.Expect.IDs) || t.Cols != spec.Hidden*spec.Streams() {
			return fmt.Errorf("layers.%d.residual has shape %v; want a row for each of %s, as wide as the hidden size of %s, %d",
				layer, tensor.Shape{t.Rows(), t.Cols}, display.Count(len(p.Expect.IDs), "token"), p.A.Name, spec.Hidden*spec.Streams())
		}
	}
	return nil
}

// sequenceLength cuts the input into sequences, since attention's time grows with the square of their
// length. They stay long enough to show each window or chunk that the whole input would.
func sequenceLength(spec *model.Spec, tokens int) int {
	longest := defaultTokens
	for _, layer := range spec.Layers {
		for _, b := range layer.Blocks() {
			if kinds[b.Kind].reach == nil {
				continue
			}
			for _, reach := range kinds[b.Kind].reach(&layer) {
				if reach < tokens {
					longest = max(longest, 2*reach)
				}
			}
		}
	}
	return arith.CeilDiv(tokens, arith.CeilDiv(tokens, longest))
}

// vocabulary returns the number of tokens that both sides have.
func (p *pass) vocabulary() int { return min(p.spec().Vocab, p.last().spec.Vocab) }

// randomIDs draws one token from each of as many equal runs of the vocabulary, so that every shard is met.
func (p *pass) randomIDs() []int {
	ids := p.random.Perm(p.Tokens)
	for i, run := range ids {
		ids[i] = (run*p.vocabulary() + p.random.IntN(p.vocabulary())) / p.Tokens
	}
	return ids
}

// normal returns some rows of one seeded table of normal numbers.
func (p *pass) normal(first, rows int) table {
	hidden := p.spec().Hidden
	for len(p.noise) < (first+rows)*hidden {
		p.noise = append(p.noise, float32(p.random.NormFloat64()))
	}
	return table{Values: p.noise[first*hidden:][:rows*hidden], Cols: hidden}
}

// recordedIDs returns the input of the whole model, if that runs and the recording has one.
func (o *Options) recordedIDs() []int {
	if o.Expect == nil || !o.Logits {
		return nil
	}
	return o.Expect.IDs
}

// recordedMoE has no rows if nothing is recorded for the layer.
func (o *Options) recordedMoE(layer int) recording.MoE {
	if o.Expect == nil || o.Expect.MoE[layer] == nil {
		return recording.MoE{}
	}
	return *o.Expect.MoE[layer]
}
