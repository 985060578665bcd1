package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"text/tabwriter"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// A terminal sends results to standard output, and progress and warnings to standard error.
type terminal struct {
	out, err    io.Writer
	interactive bool // standard error is a terminal
	colour      bool
	json, quiet bool
	// writing is set once the command may leave something to resume.
	writing atomic.Bool

	mu       sync.Mutex
	progress *progress
	answered bool // the one JSON document has been written
}

func newTerminal(out, err *os.File) *terminal {
	interactive := term.IsTerminal(int(err.Fd())) && os.Getenv("TERM") != "dumb"
	return &terminal{out: out, err: err, interactive: interactive, colour: interactive && os.Getenv("NO_COLOR") == ""}
}

const (
	red    = "31"
	yellow = "33"
)

func (t *terminal) label(text, colour string) string {
	if t.colour {
		return "\x1b[1;" + colour + "m" + text + "\x1b[0m"
	}
	return text
}

func (t *terminal) warn(warning string) {
	t.endProgress()
	fmt.Fprintln(t.err, t.label("warning:", yellow), printable(warning))
}

func (t *terminal) fail(message string) {
	fmt.Fprintln(t.err, t.label("moeckpt:", red), printable(message))
	// A mistake in the command line may have stopped its reading short of the flag.
	if t.json || slices.Contains(os.Args, "--json") {
		_ = t.writeJSON(map[string]string{"error": message}) // The message has been given.
	}
}

// result writes a command's result as JSON, or else has text write it.
func (t *terminal) result(value any, text func(io.Writer) error) error {
	t.endProgress()
	if t.json {
		return t.writeJSON(value)
	}
	return text(t.out)
}

func (t *terminal) writeJSON(value any) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.answered {
		return nil
	}
	t.answered = true
	encoder := json.NewEncoder(t.out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// A table writes aligned rows. Names come from files, so every cell is made printable.
type table struct{ *tabwriter.Writer }

func newTable(w io.Writer) table { return table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (t table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = printable(fmt.Sprint(cell))
	}
	fmt.Fprintln(t, strings.Join(texts, "\t"))
}

// printable escapes whatever could move the cursor, recolour the screen or forge a line.
func printable(text string) string {
	var safe strings.Builder
	for _, r := range strings.ToValidUTF8(text, string(utf8.RuneError)) {
		if unicode.IsGraphic(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

// count writes "1 file" or "3 files".
func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}

// some lists the first few names, and says how many more there are.
func some(names []string) string {
	const shown = 3
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}
