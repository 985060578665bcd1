package display_test

import (
	"testing"

	"github.com/moeckpt/moeckpt/internal/display"
)

func TestDisplay(t *testing.T) {
	for got, want := range map[string]string{
		display.Printable("a\x1b[2J\n\u202e é\xff"): `a\x1b[2J\n\u202e é` + "\ufffd",
		display.Count(1, "file"):                    "1 file",
		display.Count(0, "file"):                    "0 files",
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
