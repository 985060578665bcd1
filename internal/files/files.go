// Package files forwards to package store, for callers that have yet to move.
package files

import "github.com/moeckpt/moeckpt/internal/store"

// These are their namesakes in package store.
type (
	File    = store.File
	Version = store.Version
)

// These are their namesakes in package store.
var (
	Same, Clean, Real, VersionOf = store.Same, store.Clean, store.Real, store.VersionOf
	NewPool                      = func(int) *store.Pool { return store.NewPool() }
)
