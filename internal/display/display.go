// Package display prepares text for people to read.
package display

import (
	"strconv"
	"strings"
	"unicode"
)

// Printable escapes what could drive a terminal or reorder a line. Names in a checkpoint are untrusted.
func Printable(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

// Count writes "1 file" or "3 files".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return strconv.Itoa(n) + " " + noun
}
