package grid

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
)

// A Pipeline deals the layers out to PP stages of VPP chunks.
type Pipeline struct {
	PP, VPP int
	// ChunkLayers counts each chunk's layers in the order of the model: the first chunk of every
	// stage, then the second of every stage.
	ChunkLayers []int
	// AfterMTP counts the chunks that follow the one with the MTP layers.
	AfterMTP int
	// AsLayout makes the flags spell out every chunk, even where simpler ones would do.
	AsLayout bool
}

// A Chunk is a run of layers, and what else lies with them.
type Chunk struct {
	FirstLayer, Layers              int
	Embedding, FinalNorm, Head, MTP bool
}

// Single returns a grid of one rank. A torch_dist checkpoint holds what that rank would.
func Single(layers int) Grid {
	return Grid{1, 1, 1, Pipeline{PP: 1, VPP: 1, ChunkLayers: []int{layers}}}
}

// Chunk returns virtual stage v of a stage. If normEndsLayers, the final norm lies with the last
// layer, and otherwise with the head.
func (p Pipeline) Chunk(stage, v int, normEndsLayers bool) Chunk {
	i, last := v*p.PP+stage, len(p.ChunkLayers)-1
	c := Chunk{FirstLayer: Sum(p.ChunkLayers[:i]), Layers: p.ChunkLayers[i], Embedding: i == 0, Head: i == last, MTP: i == last-p.AfterMTP}
	c.FinalNorm = cond.Pick(normEndsLayers, c.Layers > 0 && Sum(p.ChunkLayers[i+1:]) == 0, c.Head)
	return c
}

func (p Pipeline) stageLayers() []int {
	stages := make([]int, p.PP)
	for i, layers := range p.ChunkLayers {
		stages[i%p.PP] += layers
	}
	return stages
}

// ChoosePipeline deals layers out as asked. What is not asked stays as in kept, where that is valid.
func ChoosePipeline(layers int, asked layouts.Grid, kept Pipeline) (Pipeline, error) {
	p := Pipeline{PP: cmp.Or(asked.PP, len(asked.PPLayers), kept.PP, 1), VPP: cmp.Or(asked.VPP, kept.VPP, 1)}
	if asked.VPP == 0 && (p.PP < 2 || p.VPP > layers/p.PP) {
		p.VPP = 1
	}
	switch {
	case len(asked.PPLayers) == 0 && p.PP == kept.PP && p.VPP == kept.VPP && Sum(kept.ChunkLayers) == layers:
		return kept, nil
	case p.PP < 1 || p.PP > max(layers, len(asked.PPLayers)):
		return p, fmt.Errorf("--pp %d does not fit %d layers; valid: 1 to %d", p.PP, layers, layers)
	case p.VPP != 1 && p.PP == 1:
		return p, fmt.Errorf("--vpp %d needs --pp 2 or more", p.VPP)
	case p.VPP < 1 || p.VPP > max(layers/p.PP, 1):
		return p, fmt.Errorf("--vpp %d does not fit %d layers in %d stages; valid: 1 to %d", p.VPP, layers, p.PP, max(layers/p.PP, 1))
	case len(asked.PPLayers) > 0:
		return p.withStages(asked.PPLayers, layers)
	case layers%p.VPP == 0:
		p.ChunkLayers = slices.Repeat(dealLayers(layers/p.VPP, p.PP), p.VPP)
	default:
		p.ChunkLayers = dealLayers(layers, p.PP*p.VPP)
	}
	return p, nil
}

func (p Pipeline) withStages(stages []int, layers int) (Pipeline, error) {
	if len(stages) != p.PP || slices.Min(stages) < 0 || slices.Max(stages) > layers || Sum(stages) != layers {
		return p, fmt.Errorf("--pp-layers %s: want %d counts that add up to %d layers, such as %s",
			commas(stages), p.PP, layers, commas(dealLayers(layers, p.PP)))
	}
	for v := range p.VPP {
		for _, count := range stages {
			p.ChunkLayers = append(p.ChunkLayers, arith.CeilDiv(count-v, p.VPP))
		}
	}
	return p, nil
}

// dealLayers shortens the first and last stages, which also have the embedding and the loss. If
// that would empty one, it deals as evenly as it can, with the longer stages in the middle.
func dealLayers(layers, stages int) []int {
	most := arith.CeilDiv(layers, stages)
	counts := slices.Repeat([]int{most}, stages)
	excess := most*stages - layers
	if arith.CeilDiv(excess, 2) < most {
		counts[0] -= excess / 2
		counts[stages-1] -= arith.CeilDiv(excess, 2)
		return counts
	}
	for i := range counts {
		if i < excess/2 || i >= stages-arith.CeilDiv(excess, 2) {
			counts[i]--
		}
	}
	return counts
}

// Describe says the pipeline in the oldest flags that can. layerList asks for --num-layer-list, which forks have.
func (p Pipeline) Describe(s *args.Settings, mtpLayers int, layerList bool) {
	var virtual, perChunk, first, last, layoutText, list any
	stages := p.stageLayers()
	switch {
	case p.AsLayout:
		layoutText = p.layoutText(mtpLayers)
	case layerList && p.VPP > 1:
		perChunk = p.ChunkLayers[0]
	case !layerList && mtpLayers > 0 && p.AfterMTP > 0:
		layoutText = p.layoutText(mtpLayers)
	case AllEqual(p.ChunkLayers):
		virtual = args.If(p.VPP > 1, p.VPP)
	case layerList:
		list = commas(stages)
	case slices.Min(p.ChunkLayers) > 0 && AllEqual(stages[1:p.PP-1]) && slices.Equal(p.ChunkLayers, slices.Repeat(p.ChunkLayers[:p.PP], p.VPP)):
		virtual, first, last = args.If(p.VPP > 1, p.VPP), stages[0], stages[p.PP-1]
	default:
		layoutText = p.layoutText(mtpLayers)
	}
	s.Record("virtual_pipeline_model_parallel_size", args.If(p.VPP > 1, p.VPP))
	s.Add("num_virtual_stages_per_pipeline_rank", virtual)
	s.Add("num_layers_per_virtual_pipeline_stage", perChunk)
	s.Add("decoder_first_pipeline_num_layers", first)
	s.Add("decoder_last_pipeline_num_layers", last)
	s.Add("pipeline_model_parallel_layout", layoutText)
	s.Add("num_layer_list", list)
	s.Add("account_for_embedding_in_pipeline_split", false)
	s.Add("account_for_loss_in_pipeline_split", false)
}

// DescribeByPattern clears the settings that shape a pipeline, for a model whose pattern of layers does that.
func (p Pipeline) DescribeByPattern(s *args.Settings) {
	Single(1).Describe(s, 0, false)
	s.Record("virtual_pipeline_model_parallel_size", args.If(p.VPP > 1, p.VPP))
}

// layoutText spells out every chunk, as in "Ett|ttt|tmL".
func (p Pipeline) layoutText(mtpLayers int) string {
	chunks := make([]string, len(p.ChunkLayers))
	for i, layers := range p.ChunkLayers {
		chunks[i] = strings.Repeat("t", layers)
	}
	chunks[len(chunks)-1-p.AfterMTP] += strings.Repeat("m", mtpLayers)
	return "E" + strings.Join(chunks, "|") + "L"
}
