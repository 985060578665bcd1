// Package lists has the helpers for slices that the standard library lacks.
package lists

import (
	"fmt"
	"slices"
)

// Map returns the results of f for the elements of a list, or nil for an empty one.
func Map[T, R any](list []T, f func(int, T) R) []R {
	if len(list) == 0 {
		return nil
	}
	results := make([]R, len(list))
	for i, element := range list {
		results[i] = f(i, element)
	}
	return results
}

// Convert is Map for a function that needs no index. Its result is never nil, so it is a list in JSON.
func Convert[T, R any](list []T, f func(T) R) []R {
	results := make([]R, len(list))
	for i, element := range list {
		results[i] = f(element)
	}
	return results
}

// Union appends to a list those of more that it lacks.
func Union[T comparable](list, more []T) []T {
	for _, element := range more {
		if !slices.Contains(list, element) {
			list = append(list, element)
		}
	}
	return list
}

// Abridged writes the first few elements of a list.
func Abridged[T any](list []T) string {
	const most = 16
	text := fmt.Sprint(list[:min(len(list), most)])
	if text = text[1 : len(text)-1]; len(list) > most {
		text += fmt.Sprintf(" and %d more", len(list)-most)
	}
	return text
}
