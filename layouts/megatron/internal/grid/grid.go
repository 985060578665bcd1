// Package grid owns the arithmetic of Megatron's ranks and pipeline stages. It knows no model.
package grid

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
)

// MaxRanks bounds the directories of a checkpoint.
const MaxRanks = 1 << 16

// Grid holds the tensor, expert and expert-tensor parallel sizes, and the pipeline.
type Grid struct {
	TP, EP, ETP int
	Pipeline
}

// Recorded returns the sizes that args record. It knows nothing of the layers in each chunk.
func Recorded(a *args.Args) Grid {
	g := Grid{TP: a.Size("tensor_model_parallel_size", 1, args.MaxHeads), EP: a.Size("expert_model_parallel_size", 1, MaxRanks)}
	g.ETP = a.Size("expert_tensor_parallel_size", g.TP, args.MaxHeads)
	g.PP = a.Size("pipeline_model_parallel_size", 1, args.MaxLayers)
	g.VPP = a.Size("virtual_pipeline_model_parallel_size", 1, args.MaxLayers)
	return g
}

// Public returns the grid as users see it.
func (g Grid) Public() layouts.Grid {
	public := layouts.Grid{TP: g.TP, PP: g.PP, VPP: g.VPP, EP: g.EP, ETP: g.ETP}
	if stages := g.stageLayers(); !AllEqual(stages) {
		public.PPLayers = stages
	}
	return public
}

// A Rank is a position within one pipeline stage.
type Rank struct{ TP, ETP, EP int }

// Ranks returns those of the smallest stage that holds the grid. The dense and the expert grid lie
// over the same ranks, so these are not every pair of tensor and expert rank.
func (g Grid) Ranks() []Rank {
	ranks := make([]Rank, g.StageSize())
	for r := range ranks {
		ranks[r] = Rank{TP: r % g.TP, ETP: r % g.ETP, EP: r / g.ETP % g.EP}
	}
	return ranks
}

// StageSize counts the Ranks.
func (g Grid) StageSize() int {
	size := g.ETP * g.EP
	for size%g.TP != 0 {
		size += g.ETP * g.EP
	}
	return size
}

// Directory names the directory from which a rank loads a torch checkpoint.
func (g Grid) Directory(stage int, r Rank) string {
	name := fmt.Sprintf("mp_rank_%02d", r.TP)
	if g.PP > 1 {
		name += fmt.Sprintf("_%03d", stage)
	}
	if g.EP > 1 {
		name += fmt.Sprintf("_%03d", r.EP)
	}
	return name
}

// Spaced lists numbers as "1 2 4".
func Spaced(numbers []int) string { return strings.Trim(fmt.Sprint(numbers), "[]") }

func commas(numbers []int) string { return strings.ReplaceAll(Spaced(numbers), " ", ",") }

// AllEqual reports whether no two numbers differ.
func AllEqual(numbers []int) bool { return len(slices.Compact(slices.Clone(numbers))) <= 1 }

// Sum adds numbers up.
func Sum(numbers []int) (total int) {
	for _, n := range numbers {
		total += n
	}
	return total
}
