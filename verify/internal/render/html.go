package render

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync"

	_ "embed"
	"html/template"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

//go:embed report.html
var pageSource string

var pageTemplate = sync.OnceValue(func() *template.Template { return template.Must(template.New("report").Parse(pageSource)) })

// The page's geometry, in pixels, and the least error that it tells from none.
const (
	plotWidth, plotHeight = 880.0, 200.0
	pageFindings          = 50 // of each check
	leastExponent         = -8
)

// page is what the template draws.
type page struct {
	*Document
	Groups []findingGroup
	Table  [][]cell
	Map    *expertMap
	Depth  *depthChart
}

// findingGroup is the first findings of one check, and the number of the rest.
type findingGroup struct {
	Check  string
	Shown  []outcome.Finding
	Hidden int
}

// WriteHTML writes the report as one page that needs no other file and runs no script.
func (r *Document) WriteHTML(w io.Writer) error {
	p := page{Document: r, Table: r.layerTable()}
	// The forward checks come first: they have fewer findings, and give causes.
	for _, check := range []string{outcome.MoE, outcome.Logits, outcome.Modules, outcome.Config, outcome.Tensors} {
		if findings := r.findingsOf(check); len(findings) > 0 {
			shown := min(len(findings), pageFindings)
			p.Groups = append(p.Groups, findingGroup{check, findings[:shown], len(findings) - shown})
		}
	}
	if p.Table != nil {
		p.Map, p.Depth = newExpertMap(r), newDepthChart(r)
	}
	var document strings.Builder
	if err := pageTemplate().Execute(&document, p); err != nil {
		return err
	}
	return writePrintable(w, document.String())
}

// label is text at a place along an axis.
type label struct {
	At   float64
	Text string
}

// expertMap has a row for each layer and a column for each expert.
type expertMap struct {
	Width, Height, CellWidth, CellHeight float64
	Cells                                []mapCell
	Rows, Columns                        []label
}

type mapCell struct {
	X, Y float64
	// Shade is a class of the style sheet.
	Shade, Title string
}

func newExpertMap(f *Document) *expertMap {
	layers := slices.DeleteFunc(slices.Clone(f.Layers), func(l outcome.Layer) bool { return len(l.Experts) == 0 })
	if len(layers) == 0 {
		return nil
	}
	experts := slices.Max(lists.Map(layers, func(_ int, l outcome.Layer) int { return len(l.Experts) }))
	m := &expertMap{CellWidth: min(28, max(2, math.Floor(plotWidth/float64(experts)))), CellHeight: 14}
	m.Width, m.Height = m.CellWidth*float64(experts), m.CellHeight*float64(len(layers))
	for row, layer := range layers {
		y := m.CellHeight * float64(row)
		m.Rows = append(m.Rows, label{y + m.CellHeight/2, fmt.Sprint(layer.Layer)})
		for e, err := range layer.Experts {
			title := fmt.Sprintf("layer %d expert %d: %v", layer.Layer, e, err)
			m.Cells = append(m.Cells, mapCell{m.CellWidth * float64(e), y, shade(err, f.Tolerance), title})
		}
	}
	for e := 0; e < experts; e += labelStep(m.CellWidth) {
		m.Columns = append(m.Columns, label{m.CellWidth * (float64(e) + 0.5), fmt.Sprint(e)})
	}
	return m
}

// labelStep returns how many steps of so many pixels lie between labels.
func labelStep(pixels float64) int { return 1 << int(max(0, math.Ceil(math.Log2(26/pixels)))) }

func shade(err outcome.Measure, tolerance float64) string {
	switch {
	case err == 0:
		return "equal"
	case err.Within(tolerance):
		return "noise"
	case err.Within(0.1):
		return "small"
	case err.Finite():
		return "large"
	}
	return "nan"
}

// depthChart plots errors against layers on a logarithmic scale.
type depthChart struct {
	Width, Height, Tolerance float64
	Series                   []series
	Errors, Layers           []label
}

type series struct {
	Name   string
	Points []point
}

type point struct {
	X, Y  float64
	Title string
}

func newDepthChart(f *Document) *depthChart {
	c := &depthChart{Width: plotWidth, Height: plotHeight, Tolerance: heightOf(outcome.Measure(f.Tolerance))}
	c.Errors = []label{{plotHeight, "0"}}
	for exponent := leastExponent + 2; exponent <= 0; exponent += 2 {
		c.Errors = append(c.Errors, label{heightOf(outcome.Measure(math.Pow10(exponent))), fmt.Sprintf("%.0e", math.Pow10(exponent))})
	}
	worst, drift := series{Name: "block"}, series{Name: "drift"}
	spacing := plotWidth / float64(len(f.Layers))
	for i, layer := range f.Layers {
		x := math.Round(spacing * (float64(i) + 0.5))
		if i%labelStep(spacing) == 0 {
			c.Layers = append(c.Layers, label{x, fmt.Sprint(layer.Layer)})
		}
		if len(layer.Blocks) > 0 {
			err := slices.Max(lists.Map(layer.Blocks, func(_ int, b outcome.Block) outcome.Measure { return b.Error }))
			worst.Points = append(worst.Points, point{x, heightOf(err), fmt.Sprintf("layer %d, worst block: %v", layer.Layer, err)})
		}
		if layer.Drift != nil {
			drift.Points = append(drift.Points, point{x, heightOf(*layer.Drift), fmt.Sprintf("layer %d, drift: %v", layer.Layer, *layer.Drift)})
		}
	}
	c.Series = []series{drift, worst}
	return c
}

// heightOf returns the distance from the top of the chart, which stands for an error of 10 or more.
func heightOf(err outcome.Measure) float64 {
	if !err.Finite() {
		return 0
	}
	exponent := min(max(math.Log10(float64(err)), leastExponent), 1)
	return math.Round(plotHeight * (1 - exponent) / (1 - leastExponent))
}
