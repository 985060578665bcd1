// Package units reads and writes sizes the way that people do.
package units

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
)

// Bytes writes a size in decimal units: "3.7 GB".
func Bytes(n int64) string {
	value, prefix := scale(n, []string{"", "k", "M", "G", "T", "P"})
	return value + " " + prefix + "B"
}

// Count writes a number of parameters: "30.5B".
func Count(n int64) string {
	value, suffix := scale(n, []string{"", "K", "M", "B", "T"})
	return value + suffix
}

func scale(n int64, names []string) (value, name string) {
	scaled, step := float64(n), 0
	for ; scaled >= 999.95 && step < len(names)-1; step++ {
		scaled /= 1000
	}
	return strconv.FormatFloat(scaled, 'f', min(step, 1), 64), names[step]
}

// ParseBytes reads a positive size such as "5GB", "512MiB", "2g" or "1000", in any letter case.
// Only the units with an "i" are binary.
func ParseBytes(text string) (int64, error) {
	number := strings.TrimRightFunc(strings.TrimSpace(text), unicode.IsLetter)
	unit := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)[len(number):]), "b")
	base := 1000.0
	if len(unit) == 2 && unit[1] == 'i' {
		base, unit = 1024, unit[:1]
	}
	value, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if unit != "" {
		value *= math.Pow(base, float64(strings.Index("kmgt", unit)+1))
	}
	if err != nil || len(unit) > 1 || !strings.Contains("kmgt", unit) || value < 1 || value > 1<<62 {
		return 0, fmt.Errorf("%q is not a size; want one such as 5GB or 512MiB", text)
	}
	return int64(value), nil
}
