package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"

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
	crashed sync.Once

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
	document, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	t.answered = true
	_, err = t.out.Write(append(printableJSON(document), '\n'))
	return err
}
