package run

import "golang.org/x/sys/unix"

// preferHugePages spares a transpose, which touches a page for each row, most of its TLB misses.
func preferHugePages(buffer []byte) { _ = unix.Madvise(buffer, unix.MADV_HUGEPAGE) }
