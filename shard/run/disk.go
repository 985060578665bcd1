package run

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/files"
)

// disk is every call by which a run changes the destination, so that tests can fail each in turn.
type disk interface {
	mkdirAll(path string) error
	// create makes a file of zeros, replacing any that was there.
	create(path string, size int64) error
	writeAt(path string, data []byte, offset int64) error
	// sync makes a file's contents, or a directory's entries, durable.
	sync(path string) error
	rename(from, to string) error
	removeAll(path string) error
	// removeEmpty removes a directory only if it is empty.
	removeEmpty(path string) error
	// writeBack asks that a range start on its way to storage and, if wait is set, waits for it.
	writeBack(path string, offset, size int64, wait bool) error
	// closeFiles ends the writing that came before it.
	closeFiles() error
}

type osDisk struct {
	noSync bool
	mu     sync.Mutex
	pool   *files.Pool
}

func (d *osDisk) mkdirAll(path string) error   { return os.MkdirAll(path, 0o777) }
func (d *osDisk) rename(from, to string) error { return os.Rename(from, to) }
func (d *osDisk) removeAll(path string) error  { return os.RemoveAll(path) }

func (d *osDisk) removeEmpty(path string) error { return os.Remove(path) }

func (d *osDisk) create(path string, size int64) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	err = file.Truncate(size)
	return errors.Join(err, file.Close(), d.files().Forget(path))
}

func (d *osDisk) writeAt(path string, data []byte, offset int64) error {
	return d.use(path, func(file *os.File) error {
		_, err := file.WriteAt(data, offset)
		return err
	})
}

func (d *osDisk) writeBack(path string, offset, size int64, wait bool) error {
	if d.noSync {
		return nil
	}
	return d.use(path, func(file *os.File) error { return writeBack(file, offset, size, wait) })
}

func (d *osDisk) sync(path string) error {
	if d.noSync {
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	// Some network file systems cannot sync a directory, and need not.
	if err := file.Sync(); !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOTSUP) {
		return err
	}
	return nil
}

func (d *osDisk) use(path string, use func(*os.File) error) error {
	file, err := d.files().Open(path)
	if err != nil {
		return err
	}
	return file.Use(use)
}

func (d *osDisk) files() *files.Pool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.pool == nil {
		d.pool = files.NewPool(os.O_WRONLY)
	}
	return d.pool
}

func (d *osDisk) closeFiles() error {
	pool := d.files()
	d.mu.Lock()
	d.pool = nil
	d.mu.Unlock()
	return pool.Close()
}

// noDisk takes every call and does nothing.
type noDisk struct{}

func (noDisk) mkdirAll(string) error                      { return nil }
func (noDisk) create(string, int64) error                 { return nil }
func (noDisk) writeAt(string, []byte, int64) error        { return nil }
func (noDisk) sync(string) error                          { return nil }
func (noDisk) rename(string, string) error                { return nil }
func (noDisk) removeAll(string) error                     { return nil }
func (noDisk) removeEmpty(string) error                   { return nil }
func (noDisk) writeBack(string, int64, int64, bool) error { return nil }
func (noDisk) closeFiles() error                          { return nil }

// freeBytes returns the space left on a path's file system, or -1 if it does not say.
func freeBytes(path string) int64 {
	var stat unix.Statfs_t
	if unix.Statfs(path, &stat) != nil || stat.Blocks == 0 {
		return -1
	}
	return int64(stat.Bavail * uint64(stat.Bsize))
}

// allocatedBytes returns the space that the files below a directory take, holes aside.
func allocatedBytes(dir string) (total int64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat unix.Stat_t
		if unix.Lstat(path, &stat) == nil {
			total += stat.Blocks * 512
		}
		return nil
	})
	return total
}
