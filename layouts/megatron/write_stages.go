package megatron

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
)

// settleStages sees that each chunk of the pipeline starts with a layer that can do without the one before.
// Where the user named no counts, it moves each cut to the nearest such layer.
func (p *plan) settleStages(line grid.Pipeline, asked layouts.Grid) (grid.Pipeline, error) {
	line.AsLayout = line.PP > 1 && p.arch.HashLayers() > 0 // or Megatron cannot tell that they lie with the embedding
	var fault string
	for i := 1; i < len(line.ChunkLayers) && fault == ""; i++ {
		if first := grid.Sum(line.ChunkLayers[:i]); line.ChunkLayers[i] > 0 && p.arch.StartsNoStage(first) != "" {
			fault = fmt.Sprintf("a stage would start with layer %d, which %s", first, p.arch.StartsNoStage(first))
		}
	}
	if fault == "" {
		return line, nil
	}
	var starts []int
	for i := 1; i < len(p.arch.Layers); i++ {
		if p.arch.StartsNoStage(i) == "" {
			starts = append(starts, i)
		}
	}
	if len(starts)+1 < len(line.ChunkLayers) {
		return line, fmt.Errorf("--pp %d: %s; the layers allow %d stages at most, virtual ones included", line.PP, fault, len(starts)+1)
	}
	moved := moveCuts(line.ChunkLayers, starts)
	switch {
	case len(asked.PPLayers) == 0:
		line.ChunkLayers = moved
		return line, nil
	case line.VPP > 1:
		return line, fmt.Errorf("--pp-layers: %s; without that flag the cuts are placed where they work", fault)
	}
	return line, fmt.Errorf("--pp-layers: %s; the nearest that works is %s", fault, strings.ReplaceAll(grid.Spaced(moved), " ", ","))
}

// moveCuts returns counts whose cuts each lie at one of the starts, of which there must be enough.
func moveCuts(counts, starts []int) (moved []int) {
	for i := 1; i < len(counts); i++ {
		wanted, open := grid.Sum(counts[:i]), starts[:len(starts)-(len(counts)-1-i)]
		cut := slices.MinFunc(open, func(a, b int) int { return max(a-wanted, wanted-a) - max(b-wanted, wanted-b) })
		moved, starts = append(moved, cut-grid.Sum(moved)), starts[slices.Index(starts, cut)+1:]
	}
	return append(moved, grid.Sum(counts)-grid.Sum(moved))
}
