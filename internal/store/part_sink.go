package store

// A PartSink is a Sink that has no positional write, and so takes large files in numbered parts. Its
// Create and WriteAt keep a whole file in memory.
type PartSink interface {
	Sink
	// PartSize returns the size of all parts but the last, for a file of a size. An empty file has one part.
	PartSize(size int64) int64
	// Begin begins a file anew. A marker that is not held appears with no further copy, but Verify does not see it.
	Begin(name string, size int64, held bool) error
	// Parts takes up a file that any process began, and says which of its parts are stored. It returns nil if there is none.
	Parts(name string, size int64) (stored []bool, err error)
	// PutPart stores a part durably, after Begin or Parts. It takes them in any order, from any goroutine.
	PutPart(name string, index int, data []byte) error
}
