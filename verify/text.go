package verify

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
)

// textFindings is how many findings of each check the text shows.
const textFindings = 10

// WriteText writes the report for a terminal: a table of the layers, the findings, and the verdict last.
func (r *Report) WriteText(w io.Writer) error {
	var text bytes.Buffer
	line := func(format string, args ...any) { text.WriteString(printable(fmt.Sprintf(format, args...)) + "\n") }
	if rows := r.layerTable(); len(rows) > 1 {
		columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
		for _, row := range rows {
			fmt.Fprintln(columns, strings.Join(each(row, func(_ int, c cell) string { return c.marked() }), "\t"))
		}
		if err := columns.Flush(); err != nil {
			return err
		}
		line("")
	}
	for _, result := range r.Checks {
		findings := r.findingsOf(result.Check)
		for _, f := range findings[:min(len(findings), textFindings)] {
			for _, part := range f.lines() {
				line("%s", part)
			}
		}
		if len(findings) > textFindings {
			line("... and %d more from the %s check; --json lists them all", len(findings)-textFindings, result.Check)
		}
	}
	if len(r.Findings) > 0 {
		line("")
	}
	for _, note := range r.notes() {
		line("%s", note)
	}
	for _, result := range r.Checks {
		line("%-7s  %-7s  %s", result.Check, result.Status, result.Summary)
	}
	line("%s", r.verdict())
	_, err := w.Write(text.Bytes())
	return err
}

// printable escapes what could steer a terminal or forge a line, since names come from files.
func printable(text string) string {
	var escaped strings.Builder
	for _, c := range text {
		if unicode.IsPrint(c) {
			escaped.WriteRune(c)
		} else {
			escaped.WriteString(strings.Trim(strconv.QuoteRune(c), "'"))
		}
	}
	return escaped.String()
}

func (r *Report) findingsOf(check Check) []Finding {
	return slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Check != check })
}

func (f Finding) lines() []string {
	lines := []string{f.Place() + ": " + f.Message}
	if f.File != "" {
		lines = append(lines, "    in "+f.File+": "+f.Tensor)
	}
	if f.Cause != "" {
		lines = append(lines, "    likely cause: "+f.Cause)
	}
	return lines
}

// notes returns what a reader should know besides the findings.
func (r *Report) notes() []string {
	notes := each(r.Warnings, func(_ int, warning string) string { return "warning: " + warning })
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
	if r.Forward != nil && len(r.Forward.Unexercised) > 0 {
		notes = append(notes, "not exercised by a forward pass: "+some(r.Forward.Unexercised))
	}
	return notes
}

func (r *Report) verdict() string {
	on := ""
	if r.Forward != nil {
		on = " (on " + r.Forward.Device + ")"
	}
	switch {
	case !r.Passed:
		return "FAILED: " + count(len(r.Findings), "difference") + on
	case r.B == "" && r.Expect == "":
		return "OK: " + r.A + " is consistent; there was nothing to compare it with" + on
	case r.B == "":
		return "OK: " + r.A + " matches " + r.Expect + on
	case r.Forward == nil && len(r.Modules) == 0:
		return "OK: the tensors are equal"
	case r.Forward != nil && r.Forward.excused():
		return "OK: the function differs, as --allow-lossy allowed" + on
	case r.Forward != nil && r.Forward.Tolerance > blockTolerance:
		return fmt.Sprintf("OK: equivalent within a tolerance of %g%s", r.Forward.Tolerance, on)
	}
	return "OK: equivalent" + on
}

// excused reports whether a token was rerouted or a block lies above its tolerance.
func (f *Forward) excused() bool {
	above := func(b Block) bool { return !b.Error.within(b.Tolerance) }
	return f.Routing.Rerouted > 0 || slices.ContainsFunc(f.Outer, above) ||
		slices.ContainsFunc(f.Layers, func(l LayerResult) bool { return slices.ContainsFunc(l.Blocks, above) })
}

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
		blockRouter, blockShared, blockMoE, blockRecordedMoE, "worst expert", "rerouted", "near-ties", "drift",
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
