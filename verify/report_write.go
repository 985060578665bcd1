package verify

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/render"
)

// WriteText writes the report for a terminal: a table of the layers, the findings, and the verdict last.
func (r *Report) WriteText(w io.Writer) error { return r.document().WriteText(w) }

// WriteHTML writes the report as one page that needs no other file and runs no script.
func (r *Report) WriteHTML(w io.Writer) error { return r.document().WriteHTML(w) }

// WriteJUnit writes the report as JUnit XML, with a test case for each check and for each layer that ran.
func (r *Report) WriteJUnit(w io.Writer) error { return r.document().WriteJUnit(w) }

func (r *Report) document() *render.Document {
	d := &render.Document{
		Title:   strings.Join(slices.DeleteFunc([]string{r.A, r.B, r.Expect}, func(name string) bool { return name == "" }), " against "),
		Verdict: r.verdict(), Passed: r.Passed, Notes: r.notes(),
	}
	for _, c := range r.Checks {
		d.Checks = append(d.Checks, render.Check{Check: string(c.Check), Status: string(c.Status), Summary: c.Summary, Incomplete: c.Status == Skipped || c.Status == Stopped})
	}
	for _, f := range r.Findings {
		d.Findings = append(d.Findings, f.internal())
	}
	if f := r.Forward; f != nil {
		d.Tokens, d.Seed, d.Tolerance, d.Layers = f.Tokens, f.Seed, f.Tolerance, lists.Map(f.Layers, internalLayer)
	}
	return d
}

// notes returns what a reader should know besides the findings.
func (r *Report) notes() []string {
	notes := lists.Map(r.Warnings, func(_ int, warning string) string { return "warning: " + warning })
	some := func(names []string) string {
		const most = 4
		if len(names) > most {
			return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
		}
		return strings.Join(names, ", ")
	}
	if len(r.Edited) > 0 {
		notes = append(notes, "changed by inserting zero experts: "+some(r.Edited))
	}
	if rounding := r.Rounding; rounding != nil && rounding.Worst != "" {
		notes = append(notes, fmt.Sprintf("rounding error of %s: %v; the worst is %s, with %v",
			display.Count(rounding.Tensors, "quantised tensor"), rounding.Error, rounding.Worst, rounding.WorstError))
	}
	if r.Forward == nil {
		return notes
	}
	for _, padding := range r.Forward.Padding {
		notes = append(notes, fmt.Sprintf("probability on the %s of %s: %v", display.Count(padding.Rows, "padding row"), padding.Name, padding.Probability))
	}
	if len(r.Forward.Unexercised) > 0 {
		notes = append(notes, "not exercised by a forward pass: "+some(r.Forward.Unexercised))
	}
	return notes
}
