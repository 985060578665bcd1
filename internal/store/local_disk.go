package store

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Disk is every call by which the local sink changes a destination, so that tests can fail each in turn.
type Disk interface {
	MkdirAll(path string) error
	// Create makes a file of zeros, replacing any that was there.
	Create(path string, size int64) error
	WriteAt(path string, data []byte, offset int64) error
	WriteBack(path string, offset, size int64, wait bool) error
	// Sync makes a file's contents, or a directory's entries, durable.
	Sync(path string) error
	Rename(from, to string) error
	RemoveAll(path string) error
	// RemoveEmpty removes a directory only if it is empty.
	RemoveEmpty(path string) error
}

type osDisk struct {
	noSync bool
	pool   *Pool // of the files being written
}

func (osDisk) MkdirAll(path string) error    { return os.MkdirAll(path, 0o777) }
func (osDisk) RemoveAll(path string) error   { return os.RemoveAll(path) }
func (osDisk) RemoveEmpty(path string) error { return os.Remove(path) }

func (osDisk) Rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return &fs.PathError{Op: "rename " + from + " to", Path: to, Err: errors.Unwrap(err)}
	}
	return nil
}

func (d osDisk) Create(path string, size int64) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Truncate(size), file.Close(), d.pool.forget(path))
}

func (d osDisk) WriteAt(path string, data []byte, offset int64) error {
	return d.use(path, func(file *os.File) error {
		_, err := file.WriteAt(data, offset)
		return err
	})
}

func (d osDisk) WriteBack(path string, offset, size int64, wait bool) error {
	if d.noSync {
		return nil
	}
	return d.use(path, func(file *os.File) error { return writeBack(file, offset, size, wait) })
}

func (d osDisk) use(path string, use func(*os.File) error) error {
	file, err := d.pool.Open(path)
	if err != nil {
		return err
	}
	return file.use(func(handle Reader) error { return use(handle.(*os.File)) })
}

func (d osDisk) Sync(path string) error {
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

// flock takes a lock that the kernel, or the file server, releases when its holder dies.
func flock(path string) (unlock func(), err error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	unlock = func() {
		_ = unix.Flock(int(file.Fd()), unix.LOCK_UN) // FUSE tells its server of a close only later.
		file.Close()
	}
	err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	// The last holder may have removed the file, and then the lock excludes nobody.
	held, _ := file.Stat()
	if named, errNamed := os.Stat(path); err == nil && errNamed == nil && os.SameFile(held, named) {
		return unlock, nil
	}
	if unlock(); err == nil || errors.Is(err, unix.EWOULDBLOCK) {
		return nil, ErrLocked
	}
	return nil, &fs.PathError{Op: "flock (on Lustre, mount with -o flock)", Path: path, Err: err}
}

// freeBytes returns the space left on the file system on which a path would lie, or -1 if it does not say.
func freeBytes(path string) int64 {
	for !Exists(path) && path != Dir(path) {
		path = Dir(path)
	}
	var stat unix.Statfs_t
	if unix.Statfs(path, &stat) != nil || stat.Blocks == 0 {
		return -1
	}
	return int64(stat.Bavail * uint64(stat.Bsize))
}

// allocatedBytes returns the space that the files below a directory take, holes aside.
func allocatedBytes(dir string) (total int64) {
	_ = Walk(dir, func(name string, _ fs.DirEntry) error {
		var stat unix.Stat_t
		if unix.Lstat(Join(dir, name), &stat) == nil {
			total += stat.Blocks * 512
		}
		return nil
	})
	return total
}

func sameFileSystem(a, b string) bool {
	var statA, statB unix.Stat_t
	return unix.Stat(a, &statA) == nil && unix.Stat(b, &statB) == nil && statA.Dev == statB.Dev
}
