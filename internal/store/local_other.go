//go:build !linux

package store

import (
	"io/fs"
	"os"
	"syscall"
)

func changeTime(stat *syscall.Stat_t) int64 { return stat.Ctimespec.Nano() }

func freshStat(path string) (fs.FileInfo, error) { return os.Stat(path) }

func writeBack(*os.File, int64, int64, bool) error { return nil }
