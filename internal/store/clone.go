package store

import (
	"errors"
	"os"
)

// A Cloner is a Sink that may be able to share a source's disk blocks.
type Cloner interface {
	// Clone makes whole blocks of a file the same as those of source from the offset at on. After an
	// error the range is undefined, and can still be written.
	Clone(name string, offset, size int64, source *File, at int64) error
}

// Clone implements Cloner.
func (s *staging) Clone(name string, offset, size int64, source *File, at int64) error {
	return source.use(func(handle Reader) error {
		from, ok := handle.(*os.File)
		if !ok {
			return errors.New("the source is no local file")
		}
		return osDisk{pool: s.pool}.use(s.file(name), func(to *os.File) error { return cloneRange(to, offset, size, from, at) })
	})
}
