package run

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

func writeBack(file *os.File, offset, size int64, wait bool) error {
	flags := unix.SYNC_FILE_RANGE_WRITE
	if wait {
		flags |= unix.SYNC_FILE_RANGE_WAIT_BEFORE | unix.SYNC_FILE_RANGE_WAIT_AFTER
	}
	// Waiting collects a write error that a later fsync might then not see, so it must be passed on.
	// Any other failure only means that the hint was not taken.
	err := unix.SyncFileRange(int(file.Fd()), offset, size, flags)
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return &fs.PathError{Op: "sync", Path: file.Name(), Err: err}
	}
	return nil
}

// preferHugePages spares a transpose, which touches a page for each row, most of its TLB misses.
func preferHugePages(buffer []byte) { _ = unix.Madvise(buffer, unix.MADV_HUGEPAGE) }
