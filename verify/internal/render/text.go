package render

import (
	"bytes"
	"fmt"
	"io"
	"strings"

	"text/tabwriter"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// textFindings is how many findings of each check the text shows.
const textFindings = 10

// WriteText writes the report for a terminal: a table of the layers, the findings, and the verdict last.
func (r *Document) WriteText(w io.Writer) error {
	var text bytes.Buffer
	line := func(format string, args ...any) {
		text.WriteString(display.Printable(fmt.Sprintf(format, args...)) + "\n")
	}
	if rows := r.layerTable(); len(rows) > 1 {
		columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
		for _, row := range rows {
			fmt.Fprintln(columns, strings.Join(lists.Map(row, func(_ int, c cell) string { return c.marked() }), "\t"))
		}
		if err := columns.Flush(); err != nil {
			return err
		}
		line("")
	}
	for _, result := range r.Checks {
		findings := r.findingsOf(result.Check)
		for _, f := range findings[:min(len(findings), textFindings)] {
			for _, part := range linesOf(f) {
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
	for _, note := range r.Notes {
		line("%s", note)
	}
	width := len(outcome.Tensors)
	for _, result := range r.Checks {
		width = max(width, len(result.Check))
	}
	for _, result := range r.Checks {
		line("%-*s  %-7s  %s", width, result.Check, result.Status, result.Summary)
	}
	line("%s", r.Verdict)
	_, err := w.Write(text.Bytes())
	return err
}
