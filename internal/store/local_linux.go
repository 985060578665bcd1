package store

import (
	"errors"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

func changeTime(stat *syscall.Stat_t) int64 { return stat.Ctim.Nano() }

// freshStat first has NFS and FUSE ask their server, since they might answer from a cache.
func freshStat(path string) (fs.FileInfo, error) {
	_ = unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, new(unix.Statx_t))
	return os.Stat(path)
}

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
