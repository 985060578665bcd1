package verify

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/model"
)

// chooseInput takes the tokens from the recording if it has any, and else from the seed.
func (p *pass) chooseInput() error {
	if p.expect != nil {
		if err := p.checkRecording(); err != nil {
			return fmt.Errorf("%s: %w", p.Expect, err)
		}
	}
	if p.ids = p.recordedIDs(); len(p.ids) == 0 && p.whole {
		p.ids = p.randomIDs()
	}
	if p.Dump != "" {
		p.dump = &recording{ids: p.ids, length: p.length, moe: map[int]*moeRecord{}, streams: map[int]table{}}
	}
	return nil
}

// checkRecording refuses a recording that the model cannot be run on.
func (p *pass) checkRecording() error {
	spec := p.spec()
	if !p.whole && len(p.expect.moe) == 0 {
		return fmt.Errorf("it has only logits, and the logits check does not run: %s", p.whyNoLogits())
	}
	for _, id := range p.expect.ids {
		if p.whole && (id < 0 || id >= p.vocabulary()) {
			return fmt.Errorf("input_ids has the token %d; the vocabulary has 0 to %d", id, p.vocabulary()-1)
		}
	}
	for _, layer := range slices.Sorted(maps.Keys(p.expect.moe)) {
		if layer >= len(spec.Layers) || spec.Layers[layer].MoE.Experts == 0 {
			return fmt.Errorf("it has layers.%d.moe.input, but layer %d of %s has no MoE block", layer, layer, p.a.Name)
		}
		if width := p.expect.moe[layer].input.cols; width != spec.Hidden {
			return fmt.Errorf("layers.%d.moe.input is %d wide, but the hidden size of %s is %d", layer, width, p.a.Name, spec.Hidden)
		}
	}
	for _, layer := range slices.Sorted(maps.Keys(p.expect.streams)) {
		if t := p.expect.streams[layer]; t.rows() != len(p.expect.ids) || t.cols != spec.Hidden {
			return fmt.Errorf("layers.%d.residual has shape %v; want a row for each of %s, as wide as the hidden size of %s, %d",
				layer, t.block().Shape, count(len(p.expect.ids), "token"), p.a.Name, spec.Hidden)
		}
	}
	return nil
}

// sequenceLength cuts the input into sequences, since attention's time grows with the square of their
// length. They stay long enough to show each window or chunk that the whole input would.
func sequenceLength(spec *model.Spec, tokens int) int {
	longest := defaultTokens
	for _, layer := range spec.Layers {
		a := layer.Attention
		for _, reach := range []int{a.Window, a.Chunk, int(a.Temperature.Floor)} {
			if reach < tokens {
				longest = max(longest, 2*reach)
			}
		}
	}
	return ceilDiv(tokens, ceilDiv(tokens, longest))
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func (p *pass) whyNoLogits() string {
	if result := p.report.result(CheckLogits); result != nil {
		return result.Summary
	}
	return "--checks leaves it out"
}

// vocabulary returns the number of tokens that both sides have.
func (p *pass) vocabulary() int { return min(p.spec().Vocab, p.last().spec.Vocab) }

// randomIDs draws one token from each of as many equal runs of the vocabulary, so that every shard is met.
func (p *pass) randomIDs() []int {
	ids := p.random.Perm(p.tokens)
	for i, run := range ids {
		ids[i] = (run*p.vocabulary() + p.random.IntN(p.vocabulary())) / p.tokens
	}
	return ids
}

// normal returns some rows of one seeded table of normal numbers.
func (p *pass) normal(first, rows int) table {
	hidden := p.spec().Hidden
	for len(p.noise) < (first+rows)*hidden {
		p.noise = append(p.noise, float32(p.random.NormFloat64()))
	}
	return table{p.noise[first*hidden:][:rows*hidden], hidden}
}
