package verify

import (
	"fmt"
	"slices"
	"strconv"
)

// cell is an entry of the table of layers.
type cell struct {
	Text   string
	Failed bool
}

func (c cell) marked() string {
	if c.Failed {
		return c.Text + " !"
	}
	return c.Text
}

// layerTable returns a row of headings and a row for each layer, or nothing if no block was compared.
func (r *Report) layerTable() [][]cell {
	if r.Forward == nil {
		return nil
	}
	headings := []string{"layer"}
	layers := each(r.Forward.Layers, func(_ int, l LayerResult) map[string]cell { return l.cells(r.Forward.Tolerance) })
	for _, name := range []string{
		blockAttention, blockNorm, blockDense, blockAttention + " 2", blockNorm + " 2", blockDense + " 2",
		blockRouter, blockShared, blockMoE, blockRecordedMoE, blockRecordedLayer, "worst expert", "rerouted", "near-ties", "drift",
	} {
		if slices.ContainsFunc(layers, func(cells map[string]cell) bool { return cells[name].Text != "" }) {
			headings = append(headings, name)
		}
	}
	if len(headings) == 1 {
		return nil
	}
	rows := [][]cell{each(headings, func(_ int, name string) cell { return cell{Text: name} })}
	for _, cells := range layers {
		rows = append(rows, each(headings, func(_ int, name string) cell {
			if c, ok := cells[name]; ok {
				return c
			}
			return cell{Text: "-"}
		}))
	}
	return rows
}

func (l LayerResult) cells(tolerance float64) map[string]cell {
	cells := map[string]cell{"layer": {Text: strconv.Itoa(l.Layer)}}
	for _, b := range l.Blocks {
		cells[b.Name] = cell{b.Error.String(), !b.OK}
	}
	if len(l.Experts) > 0 {
		worst := slices.Max(l.Experts)
		text := worst.String()
		if worst != 0 {
			text += fmt.Sprintf(" (#%d)", slices.IndexFunc(l.Experts, func(m Measure) bool { return m == worst || !m.finite() }))
		}
		cells["worst expert"] = cell{text, !worst.within(tolerance)}
	}
	if l.Routing.Tokens > 0 {
		cells["rerouted"], cells["near-ties"] = cell{Text: strconv.Itoa(l.Routing.Rerouted)}, cell{Text: strconv.Itoa(l.Routing.NearTies)}
	}
	if l.Drift != nil {
		cells["drift"] = cell{Text: l.Drift.String()}
	}
	return cells
}
