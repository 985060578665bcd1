// Package atomicfile forwards to package store, for callers that have yet to move.
package atomicfile

import "github.com/moeckpt/moeckpt/internal/store"

// These are their namesakes in package store.
var (
	Write = store.WriteFile
	Same  = store.Same
)
