package render

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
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
func (r *Document) layerTable() [][]cell {
	headings := []string{"layer"}
	last := []string{outcome.Router, outcome.SharedExpert, outcome.MoE, outcome.RecordedMoE, outcome.RecordedLayer, "worst expert", "rerouted", "near-ties", "drift"}
	for _, layer := range r.Layers {
		for _, b := range layer.Blocks {
			if !slices.Contains(headings, b.Name) && !slices.Contains(last, b.Name) {
				headings = append(headings, b.Name)
			}
		}
	}
	layers := lists.Map(r.Layers, func(_ int, l outcome.Layer) map[string]cell { return cellsOf(l, r.Tolerance) })
	for _, name := range last {
		if slices.ContainsFunc(layers, func(cells map[string]cell) bool { return cells[name].Text != "" }) {
			headings = append(headings, name)
		}
	}
	if len(headings) == 1 {
		return nil
	}
	rows := [][]cell{lists.Map(headings, func(_ int, name string) cell { return cell{Text: name} })}
	for _, cells := range layers {
		rows = append(rows, lists.Map(headings, func(_ int, name string) cell {
			if c, ok := cells[name]; ok {
				return c
			}
			return cell{Text: "-"}
		}))
	}
	return rows
}

func cellsOf(l outcome.Layer, tolerance float64) map[string]cell {
	cells := map[string]cell{"layer": {Text: strconv.Itoa(l.Layer)}}
	for _, b := range l.Blocks {
		cells[b.Name] = cell{b.Error.String(), !b.OK}
	}
	if len(l.Experts) > 0 {
		worst := slices.Max(l.Experts)
		text := worst.String()
		if worst != 0 {
			text += fmt.Sprintf(" (#%d)", slices.IndexFunc(l.Experts, func(m outcome.Measure) bool { return m == worst || !m.Finite() }))
		}
		cells["worst expert"] = cell{text, !worst.Within(tolerance)}
	}
	if l.Routing.Tokens > 0 {
		cells["rerouted"], cells["near-ties"] = cell{Text: strconv.Itoa(l.Routing.Rerouted)}, cell{Text: strconv.Itoa(l.Routing.NearTies)}
	}
	if l.Drift != nil {
		cells["drift"] = cell{Text: l.Drift.String()}
	}
	return cells
}
