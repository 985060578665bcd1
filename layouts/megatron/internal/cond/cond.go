// Package cond has the conditional expressions that keep tables of settings and messages to a line each.
package cond

import "slices"

// Pick returns a if first is true, and otherwise b.
func Pick[T any](first bool, a, b T) T {
	if first {
		return a
	}
	return b
}

// Text returns the text if it applies, and otherwise "".
func Text(applies bool, text string) string { return Pick(applies, text, "") }

// Texts returns those that are not empty.
func Texts(texts ...string) []string {
	return slices.DeleteFunc(texts, func(text string) bool { return text == "" })
}
