package megatron

import (
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/shard"
)

// Faulty holds layouts like Torch whose placement is wrong, for writing and reading alike.
var Faulty = map[string]layouts.Layout{
	"gate and up split as one matrix": &layout{megatronLM, false, func(s blocks.Site) []shard.Placement {
		placed, width := blocks.Place(s), s.Width
		s.Width = blocks.Share{Of: 1}
		for i, uncut := range blocks.Place(s) {
			if strings.Contains(uncut.Name, "experts.linear_fc1") {
				placed[i].Expr = shard.Split(uncut.Expr, 0, width.Index, width.Of)
			}
		}
		return placed
	}},
	"experts misnumbered": &layout{megatronLM, false, func(s blocks.Site) []shard.Placement {
		s.Experts.Index = s.Experts.Of - 1 - s.Experts.Index
		return blocks.Place(s)
	}},
	"square matrix the wrong way round": &layout{megatronLM, false, func(s blocks.Site) []shard.Placement {
		placed := blocks.Place(s)
		for i := range placed {
			if strings.Contains(placed[i].Name, "experts.linear_fc2") {
				placed[i].Expr = shard.Transpose(placed[i].Expr)
			}
		}
		return placed
	}},
}

// UnknownKeys counts the args of a checkpoint, and lists those that have no class, on or not.
func UnknownKeys(c *layouts.Checkpoint) (count int, unknown []string) {
	values := nativeOf(c).args.Values
	for key := range values {
		if !args.IsKnown(key) {
			unknown = append(unknown, key)
		}
	}
	return len(values), unknown
}
