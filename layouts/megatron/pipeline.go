package megatron

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
)

// A pipeline deals the layers out to pp stages of vpp chunks.
type pipeline struct {
	pp, vpp int
	// chunkLayers counts each chunk's layers in the order of the model: the first chunk of every
	// stage, then the second of every stage.
	chunkLayers []int
	// afterMTP counts the chunks that follow the one with the MTP layers.
	afterMTP int
}

// A chunk is a run of layers, and what else lies with them.
type chunk struct {
	firstLayer, layers              int
	embedding, finalNorm, head, mtp bool
}

// chunk returns virtual stage v of a stage. If normEndsLayers, the final norm lies with the last
// layer, and otherwise with the head.
func (p pipeline) chunk(stage, v int, normEndsLayers bool) chunk {
	i, last := v*p.pp+stage, len(p.chunkLayers)-1
	c := chunk{firstLayer: sum(p.chunkLayers[:i]), layers: p.chunkLayers[i], embedding: i == 0, head: i == last, mtp: i == last-p.afterMTP}
	c.finalNorm = pick(normEndsLayers, c.layers > 0 && sum(p.chunkLayers[i+1:]) == 0, c.head)
	return c
}

func (p pipeline) endsWithoutLayers() bool { return p.chunkLayers[len(p.chunkLayers)-1] == 0 }

func (p pipeline) stageLayers() []int {
	stages := make([]int, p.pp)
	for i, layers := range p.chunkLayers {
		stages[i%p.pp] += layers
	}
	return stages
}

// stateKey returns the key under which a rank's file holds virtual stage v.
func (p pipeline) stateKey(v int) string {
	if p.vpp == 1 {
		return "model"
	}
	return fmt.Sprint("model", v)
}

func choosePipeline(layers int, asked layouts.Grid, kept pipeline) (pipeline, error) {
	p := pipeline{pp: cmp.Or(asked.PP, len(asked.PPLayers), kept.pp, 1), vpp: cmp.Or(asked.VPP, kept.vpp, 1)}
	if asked.VPP == 0 && (p.pp < 2 || p.vpp > layers/p.pp) {
		p.vpp = 1
	}
	switch {
	case len(asked.PPLayers) == 0 && p.pp == kept.pp && p.vpp == kept.vpp && sum(kept.chunkLayers) == layers:
		return kept, nil
	case p.pp < 1 || p.pp > max(layers, len(asked.PPLayers)):
		return p, fmt.Errorf("--pp %d does not fit %d layers; valid: 1 to %d", p.pp, layers, layers)
	case p.vpp != 1 && p.pp == 1:
		return p, fmt.Errorf("--vpp %d needs --pp 2 or more", p.vpp)
	case p.vpp < 1 || p.vpp > max(layers/p.pp, 1):
		return p, fmt.Errorf("--vpp %d does not fit %d layers in %d stages; valid: 1 to %d", p.vpp, layers, p.pp, max(layers/p.pp, 1))
	case len(asked.PPLayers) > 0:
		return p.withStages(asked.PPLayers, layers)
	case layers%p.vpp == 0:
		p.chunkLayers = slices.Repeat(dealLayers(layers/p.vpp, p.pp), p.vpp)
	default:
		p.chunkLayers = dealLayers(layers, p.pp*p.vpp)
	}
	return p, nil
}

func (p pipeline) withStages(stages []int, layers int) (pipeline, error) {
	if len(stages) != p.pp || slices.Min(stages) < 0 || slices.Max(stages) > layers || sum(stages) != layers {
		return p, fmt.Errorf("--pp-layers %s: want %d counts that add up to %d layers, such as %s",
			commas(stages), p.pp, layers, commas(dealLayers(layers, p.pp)))
	}
	for v := range p.vpp {
		for _, count := range stages {
			p.chunkLayers = append(p.chunkLayers, ceilDiv(count-v, p.vpp))
		}
	}
	return p, nil
}

// dealLayers shortens the first and last stages, which also have the embedding and the loss. If
// that would empty one, it deals as evenly as it can, with the longer stages in the middle.
func dealLayers(layers, stages int) []int {
	most := ceilDiv(layers, stages)
	counts := slices.Repeat([]int{most}, stages)
	excess := most*stages - layers
	if ceilDiv(excess, 2) < most {
		counts[0] -= excess / 2
		counts[stages-1] -= ceilDiv(excess, 2)
		return counts
	}
	for i := range counts {
		if i < excess/2 || i >= stages-ceilDiv(excess, 2) {
			counts[i]--
		}
	}
	return counts
}

// describe says the pipeline in the oldest flags that can.
func (p pipeline) describe(s *settings, k kind, mtpLayers int) {
	var virtual, perChunk, first, last, layoutText, list any
	stages := p.stageLayers()
	switch {
	case k == kindMindSpeed && p.vpp > 1:
		perChunk = p.chunkLayers[0]
	case allEqual(p.chunkLayers):
		virtual = ifSet(p.vpp > 1, p.vpp)
	case k == kindMindSpeed:
		list = commas(stages)
	case slices.Min(p.chunkLayers) > 0 && allEqual(stages[1:p.pp-1]) && slices.Equal(p.chunkLayers, slices.Repeat(p.chunkLayers[:p.pp], p.vpp)):
		virtual, first, last = ifSet(p.vpp > 1, p.vpp), stages[0], stages[p.pp-1]
	default:
		layoutText = p.layoutText(mtpLayers)
	}
	s.record("virtual_pipeline_model_parallel_size", ifSet(p.vpp > 1, p.vpp))
	s.add("num_virtual_stages_per_pipeline_rank", virtual)
	s.add("num_layers_per_virtual_pipeline_stage", perChunk)
	s.add("decoder_first_pipeline_num_layers", first)
	s.add("decoder_last_pipeline_num_layers", last)
	s.add("pipeline_model_parallel_layout", layoutText)
	s.add("num_layer_list", list)
	s.add("account_for_embedding_in_pipeline_split", false)
	s.add("account_for_loss_in_pipeline_split", false)
}

// layoutText spells out every chunk, as in "Ett|ttt|tmL".
func (p pipeline) layoutText(mtpLayers int) string {
	chunks := make([]string, len(p.chunkLayers))
	for i, layers := range p.chunkLayers {
		chunks[i] = strings.Repeat("t", layers)
	}
	chunks[len(chunks)-1-p.afterMTP] += strings.Repeat("m", mtpLayers)
	return "E" + strings.Join(chunks, "|") + "L"
}

func commas(numbers []int) string { return strings.ReplaceAll(spaced(numbers), " ", ",") }

func sum(numbers []int) (total int) {
	for _, n := range numbers {
		total += n
	}
	return total
}
