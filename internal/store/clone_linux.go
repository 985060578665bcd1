package store

import (
	"os"

	"golang.org/x/sys/unix"
)

func cloneRange(to *os.File, offset, size int64, from *os.File, at int64) error {
	return unix.IoctlFileCloneRange(int(to.Fd()), &unix.FileCloneRange{
		Src_fd: int64(from.Fd()), Src_offset: uint64(at), Src_length: uint64(size), Dest_offset: uint64(offset),
	})
}
