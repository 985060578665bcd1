package run

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// errLocked says that another process holds a lock.
var errLocked = errors.New("locked")

// tryLock takes a lock that the kernel, or the file server, releases when its holder dies.
func tryLock(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		file.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, errLocked
		}
		return nil, &fs.PathError{Op: "flock (on Lustre, mount with -o flock)", Path: path, Err: err}
	}
	// The last holder may have removed the file, and then the lock excludes nobody.
	held, _ := file.Stat()
	if named, err := os.Stat(path); err != nil || !os.SameFile(held, named) {
		file.Close()
		return nil, errLocked
	}
	return file, nil
}

// unlock releases a lock before it closes the file, since FUSE tells its server of a close only later.
func unlock(file *os.File) {
	_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
	file.Close()
}

// waitLock waits for a lock that is only ever held briefly.
func waitLock(ctx context.Context, path string) (*os.File, error) {
	for {
		if file, err := tryLock(path); !errors.Is(err, errLocked) {
			return file, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
}
