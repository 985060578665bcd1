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

// writePrintable escapes a whole document. Markup escapes leave controls and direction marks as they are.
func writePrintable(w io.Writer, document string) error {
	lines := each(strings.Split(document, "\n"), func(_ int, line string) string { return printable(line) })
	_, err := io.WriteString(w, strings.Join(lines, "\n"))
	return err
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
	if r.Forward == nil {
		return notes
	}
	for _, padding := range r.Forward.Padding {
		notes = append(notes, fmt.Sprintf("probability on the %s of %s: %v", count(padding.Rows, "padding row"), padding.Name, padding.Probability))
	}
	if len(r.Forward.Unexercised) > 0 {
		notes = append(notes, "not exercised by a forward pass: "+some(r.Forward.Unexercised))
	}
	return notes
}
