// Package atomicfile writes single files, such as reports, so that a failure leaves the earlier one whole.
package atomicfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/moeckpt/moeckpt/internal/files"
)

// Write replaces the file at path, or the one that a link there points to, once write has succeeded.
// A pipe or a device is written to directly.
func Write(path string, write func(io.Writer) error) error {
	old, err := os.OpenFile(path, os.O_WRONLY, 0) // A rename alone would replace a read-only file.
	if errors.Is(err, fs.ErrNotExist) {
		return replace(path, write)
	} else if err != nil {
		return err
	}
	if info, err := old.Stat(); err == nil && !info.Mode().IsRegular() {
		return errors.Join(write(old), old.Close())
	}
	if err := old.Close(); err != nil {
		return err
	}
	return replace(path, write)
}

func replace(path string, write func(io.Writer) error) error {
	path = files.Real(path)
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err == nil {
		defer func() { _ = file.Cleanup() }() // It has nothing to do after a success.
		if err = write(file); err == nil {
			err = file.CloseAtomicallyReplace()
		}
	}
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return nil
}

// Same reports whether two paths lead to one file, or would once it is written.
func Same(a, b string) bool {
	return a != "" && b != "" && (files.Same(a, b) || files.Real(a) == files.Real(b))
}
