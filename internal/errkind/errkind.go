// Package errkind makes errors that errors.Is matches with a sentinel whose text they do not repeat.
package errkind

import "fmt"

// Errorf is fmt.Errorf for an error of the given kind.
func Errorf(kind error, format string, values ...any) error {
	return &kinded{fmt.Errorf(format, values...), kind}
}

type kinded struct {
	error
	kind error
}

func (k *kinded) Unwrap() []error { return []error{k.error, k.kind} }
