package files

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
)

// ErrChanged is the kind of error that says that a file is no longer the one that was opened.
var ErrChanged = errors.New("the source has changed")

// A Version tells one state of one file from all others. Programs can set Modified, as cp -p does,
// but not Changed. Equal versions thus mean equal contents; unequal ones may only mean a chmod.
// The device is left out, since each mount and each node numbers it differently.
type Version struct {
	Size              int64
	Modified, Changed int64 // mtime and ctime, in nanoseconds
	Inode             uint64
}

// VersionOf returns the present version of the file at a path.
func VersionOf(path string) (Version, error) {
	info, err := stat(path)
	if err != nil {
		return Version{}, err
	}
	return versionOf(info), nil
}

func stat(path string) (fs.FileInfo, error) {
	refreshAttributes(path)
	return os.Stat(path)
}

func versionOf(info fs.FileInfo) Version {
	raw := info.Sys().(*syscall.Stat_t)
	return Version{info.Size(), info.ModTime().UnixNano(), changeTime(raw), raw.Ino}
}
