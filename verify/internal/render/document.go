// Package render writes a report as text, as HTML and as JUnit XML.
package render

import (
	"io"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// Document is what every form of a report shows.
type Document struct {
	Title, Verdict string
	Passed         bool
	Checks         []Check
	Findings       []outcome.Finding
	// Notes is what a reader should know besides the findings.
	Notes []string

	// The rest is zero if no forward pass ran.
	Tokens    int
	Seed      uint64
	Tolerance float64
	Layers    []outcome.Layer
}

// Check is how one check ended. Incomplete says that it was skipped or stopped.
type Check struct {
	Check, Status, Summary string
	Incomplete             bool
}

// writePrintable escapes a whole document. Markup escapes leave controls and direction marks as they are.
func writePrintable(w io.Writer, document string) error {
	lines := lists.Map(strings.Split(document, "\n"), func(_ int, line string) string { return display.Printable(line) })
	_, err := io.WriteString(w, strings.Join(lines, "\n"))
	return err
}

func (r *Document) findingsOf(check string) []outcome.Finding {
	return slices.DeleteFunc(slices.Clone(r.Findings), func(f outcome.Finding) bool { return f.Check != check })
}

func linesOf(f outcome.Finding) []string {
	lines := []string{f.Place() + ": " + f.Message}
	if f.File != "" {
		lines = append(lines, "    in "+f.File+": "+f.Tensor)
	}
	if f.Cause != "" {
		lines = append(lines, "    likely cause: "+f.Cause)
	}
	return lines
}
