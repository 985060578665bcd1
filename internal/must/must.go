// Package must ends a test at an error that it does not expect.
package must

import (
	"strings"
	"testing"
)

// Get returns a call's value, and panics on its error: Go lets no t precede a call's two results.
func Get[T any](value T, err error) T {
	Do(err)
	return value
}

// Do panics on an error, where there is no t at hand.
func Do(err error) {
	if err != nil {
		panic(err)
	}
}

// OK fails the test on an error.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Fail requires an error whose message has each of the parts.
func Fail(t testing.TB, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, want one with %q", parts)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Fatalf("got %v, want an error with %q", err, part)
		}
	}
}
