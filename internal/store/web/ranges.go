package web

import (
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/store"
)

// Answer is a server's answer to a request for a range.
type Answer struct {
	Body io.ReadCloser
	// ContentRange is empty if the server sends the whole file.
	ContentRange  string
	ContentLength int64
}

// File reads one version of a file by ranges.
type File struct {
	Path    string
	Size    int64
	Retrier *Retrier
	// Get makes one attempt, with the given value of the Range header.
	Get func(byteRange string) (Answer, error)
}

// Close implements store.Reader.
func (*File) Close() error { return nil }

// ReadAt implements store.Reader. After a body that is cut short it asks for the rest.
func (f *File) ReadAt(data []byte, offset int64) (done int, err error) {
	if offset < 0 {
		return 0, &fs.PathError{Op: "read", Path: f.Path, Err: fs.ErrInvalid}
	}
	wanted := int(max(0, min(int64(len(data)), f.Size-offset)))
	if wanted > 0 {
		err = f.Retrier.Do(f.Path, func() error {
			n, err := f.fill(data[done:wanted], offset+int64(done))
			done += n
			return err
		})
	}
	if err == nil && done < len(data) {
		err = io.EOF
	}
	return done, err
}

func (f *File) fill(data []byte, offset int64) (int, error) {
	last := offset + int64(len(data)) - 1
	answer, err := f.Get(fmt.Sprintf("bytes=%d-%d", offset, last))
	if err != nil {
		return 0, err
	}
	defer answer.Body.Close()
	if err := f.seek(answer, offset, last); err != nil {
		return 0, err
	}
	n, err := io.ReadFull(answer.Body, data)
	if err != nil {
		return n, Again(fmt.Errorf("the answer was cut short: %w", err))
	}
	return n, nil
}

// seek checks that an answer holds the range, and reads up to its start.
func (f *File) seek(answer Answer, first, last int64) error {
	if answer.ContentRange != "" {
		var from, to, size int64
		if _, err := fmt.Sscanf(answer.ContentRange, "bytes %d-%d/%d", &from, &to, &size); err != nil || size == f.Size && (from != first || to > last) {
			return Again(fmt.Errorf("asked for bytes %d-%d, the server sent %.80q", first, last, answer.ContentRange))
		} else if size != f.Size {
			return Changed(f.Path)
		}
		return nil
	}
	// A page of errors can come with status 200 too.
	if answer.ContentLength != f.Size {
		return Again(errors.New("the server answered a request for a range with neither that range nor the whole file"))
	} else if first > store.RequestBytes {
		return Again(errors.New("the server, or a proxy before it, ignores Range, without which a large file cannot be read in place"))
	}
	if _, err := io.CopyN(io.Discard, answer.Body, first); err != nil {
		return Again(fmt.Errorf("the answer was cut short: %w", err))
	}
	return nil
}

// Changed returns the error for a file that is no longer the version that was opened.
func Changed(path string) error {
	return errkind.Errorf(store.ErrChanged, "%s was replaced while it was in use", path)
}
