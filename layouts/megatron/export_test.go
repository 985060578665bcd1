package megatron

import (
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
)

// Faulty holds layouts like Torch whose placement is wrong, for writing and reading alike.
var Faulty = map[string]layouts.Layout{
	"gate and up split as one matrix": &layout{kindTorch, func(s site) []shard.Placement {
		placed, width := place(s), s.width
		s.width = whole
		for i, uncut := range place(s) {
			if strings.Contains(uncut.Name, "experts.linear_fc1") {
				placed[i].Expr = width.rows(uncut.Expr)
			}
		}
		return placed
	}},
	"experts misnumbered": &layout{kindTorch, func(s site) []shard.Placement {
		s.experts.index = s.experts.of - 1 - s.experts.index
		return place(s)
	}},
	"square matrix the wrong way round": &layout{kindTorch, func(s site) []shard.Placement {
		placed := place(s)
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
	values := nativeOf(c).args.values
	for key := range values {
		if !isKnown(key) {
			unknown = append(unknown, key)
		}
	}
	return len(values), unknown
}
