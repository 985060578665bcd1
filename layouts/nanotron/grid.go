package nanotron

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
)

// chooseGrid fills in the sizes that were not named: from kept where that is valid, and else 1.
func chooseGrid(c *modelConfig, named, kept layouts.Grid) (layouts.Grid, error) {
	grid := layouts.Grid{TP: cmp.Or(named.TP, 1), PP: cmp.Or(named.PP, 1), EP: cmp.Or(named.EP, 1)}
	for _, axis := range []struct {
		size        *int
		named, kept int
	}{{&grid.TP, named.TP, kept.TP}, {&grid.PP, named.PP, kept.PP}, {&grid.EP, named.EP, kept.EP}} {
		if axis.named == 0 && axis.kept > 0 {
			if *axis.size = axis.kept; checkGrid(c, grid) != nil {
				*axis.size = 1
			}
		}
	}
	return grid, checkGrid(c, grid)
}

func checkGrid(c *modelConfig, grid layouts.Grid) error {
	if grid.PP < 1 || grid.PP > c.Layers+1 {
		return fmt.Errorf("--pp %d is not possible with %d layers and the head; valid: 1 to %d", grid.PP, c.Layers, c.Layers+1)
	}
	if err := checkExpertRanks(c, grid.EP); err != nil {
		return err
	}
	what := indivisible(c, grid.EP, grid.TP)
	if what == "" {
		return nil
	}
	valid := slices.DeleteFunc(layouts.Divisors(c.KVHeads), func(tp int) bool { return indivisible(c, grid.EP, tp) != "" })
	return fmt.Errorf("--tp %d does not divide %s; valid: %s", grid.TP, what, words(valid))
}

func checkExpertRanks(c *modelConfig, ep int) error {
	switch experts := c.Llamoe.Experts; {
	case ep == 1:
		return nil
	case !c.Llamoe.Is:
		return fmt.Errorf("--ep %d: nanotron's Qwen2-MoE has no expert parallelism; valid: 1", ep)
	case ep < 1 || ep >= experts || experts%ep != 0:
		divisors := layouts.Divisors(experts)
		valid := words(divisors[:max(len(divisors)-1, 1)])
		if ep >= experts {
			return fmt.Errorf("--ep %d with %d experts: on such a grid nanotron saves and loads expert 0 only, and the others are lost; valid: %s", ep, experts, valid)
		}
		return fmt.Errorf("--ep %d does not divide %d experts; valid: %s", ep, experts, valid)
	}
	return nil
}

// indivisible names a size that tp tensor ranks cannot share, if there is one.
func indivisible(c *modelConfig, ep, tp int) string {
	if tp < 1 || c.KVHeads%tp != 0 {
		return fmt.Sprintf("%d key-value heads", c.KVHeads)
	}
	if rows := c.Llamoe.Experts / ep * c.Intermediate; rows%tp != 0 {
		return fmt.Sprintf("an expert rank's %d rows", rows)
	}
	for _, layer := range c.spec().Layers {
		if width := layer.Dense + layer.MoE.Shared; width%tp != 0 {
			return fmt.Sprintf("the width %d of a dense MLP or shared expert", width)
		}
	}
	return ""
}

func words(numbers []int) string { return strings.Trim(fmt.Sprint(numbers), "[]") }

// stages returns the pipeline stage of each block as nanotron assigns it, rounding included. A stage
// ends with the block that takes the running cost past the stage's share of the total. Every layer
// costs what a dense one does. The final norm costs nothing, but may end a stage too.
func stages(c *modelConfig, pp int) []int {
	layerCost := 4*c.Hidden*c.Hidden + 3*c.Intermediate*c.Hidden
	total := float64(c.Layers*layerCost + c.Vocab*c.Hidden)
	stage := make([]int, c.Layers+3)
	for block := range c.Layers + 2 {
		stage[block+1] = stage[block]
		if float64(min(block, c.Layers)*layerCost) > total*(float64(stage[block]+1)/float64(pp)) {
			stage[block+1]++
		}
	}
	return stage
}

func gridWarnings(c *modelConfig, grid layouts.Grid, stage []int) (warnings []string) {
	if last := stage[len(stage)-1]; last < grid.PP-1 {
		warnings = append(warnings, fmt.Sprintf("nanotron's cost rule puts weights on only %d of the %d pipeline stages", last+1, grid.PP))
	}
	if c.Qwen.Is && grid.PP > 1 {
		warnings = append(warnings, "nanotron loads Qwen2-MoE with pp > 1, but its forward pass (as of commit 2411b022) then fails on the later stages")
	}
	return warnings
}
