package layouts

import (
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// maxTextFile bounds ReadFile. The largest files read whole are indexes of 1T models, at about 15 MB.
const maxTextFile = 128 << 20

// Dir is read-only access to the path that the user named, which may also be a single file, called ".".
// Names use slashes, and one that leads outside is refused. Symbolic links are followed, as
// Hugging Face's cache needs.
type Dir struct {
	path string
	pool *store.Pool
}

// OpenDir returns a Dir to be closed when its files have been read. However many of them are open,
// it holds only a few descriptors.
func OpenDir(path string) Dir { return Dir{store.Clean(path), store.NewPool()} }

// Close closes the files of the Dir and of those derived from it.
func (d Dir) Close() error { return d.pool.Close() }

// Path returns the path of a name, for messages.
func (d Dir) Path(name string) string { return store.Join(d.path, filepath.Clean(name)) }

// Sub returns the Dir of a name that the program chose or listed, such as ".." or an iteration.
func (d Dir) Sub(name string) Dir { return Dir{d.Path(name), d.pool} }

// At returns the Dir of another path that the user named. It is closed with d.
func (d Dir) At(path string) Dir { return Dir{store.Clean(path), d.pool} }

// Stat describes a name.
func (d Dir) Stat(name string) (fs.FileInfo, error) {
	if err := d.checkLocal(name); err != nil {
		return nil, err
	}
	return d.pool.Stat(d.Path(name))
}

// Has reports whether a name exists.
func (d Dir) Has(name string) bool {
	_, err := d.Stat(name)
	return err == nil
}

// List returns a directory's entries, sorted by name.
func (d Dir) List(name string) ([]fs.DirEntry, error) {
	if err := d.checkLocal(name); err != nil {
		return nil, err
	}
	return d.pool.List(d.Path(name))
}

// Open returns a regular file. The same name gives the same File.
func (d Dir) Open(name string) (tensor.File, error) {
	if err := d.checkLocal(name); err != nil {
		return nil, err
	}
	file, err := d.pool.Open(d.Path(name))
	if err != nil {
		return nil, err
	}
	return file, nil
}

// Opened returns the files that were opened through the Dir or those derived from it, sorted by path.
func (d Dir) Opened() (opened []tensor.File) {
	for _, file := range d.pool.Files() {
		opened = append(opened, file)
	}
	return opened
}

// ReadFile returns the contents of a config or an index.
func (d Dir) ReadFile(name string) ([]byte, error) {
	file, err := d.Open(name)
	if err != nil {
		return nil, err
	}
	if file.Size() > maxTextFile {
		return nil, fmt.Errorf("%s: %d bytes; the limit for such a file is %d", file.Name(), file.Size(), maxTextFile)
	}
	data := make([]byte, file.Size())
	_, err = file.ReadAt(data, 0)
	return data, err
}

func (d Dir) checkLocal(name string) error {
	if !filepath.IsLocal(filepath.FromSlash(name)) {
		return fmt.Errorf("%s: the path %q leads outside the checkpoint", d.path, name)
	}
	return nil
}
