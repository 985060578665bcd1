package store

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/google/renameio/v2"

	"github.com/moeckpt/moeckpt/internal/errkind"
)

// Local is the store of all mounted file systems.
type Local struct {
	// WrapDisk, if set, comes between a sink and the disk.
	WrapDisk func(Disk) Disk
}

// Stat implements Store.
func (Local) Stat(path string) (fs.FileInfo, error) { return os.Stat(path) }

// List implements Store.
func (Local) List(path string) ([]fs.DirEntry, error) { return os.ReadDir(path) }

// Version implements Store.
func (Local) Version(path string) (Version, error) {
	info, err := freshStat(path)
	if err != nil {
		return Version{}, err
	} else if !info.Mode().IsRegular() {
		return Version{}, fmt.Errorf("%s is not a regular file", path)
	}
	return versionOf(info), nil
}

// versionOf leaves the device out, since each mount and each node numbers it differently.
func versionOf(info fs.FileInfo) Version {
	raw := info.Sys().(*syscall.Stat_t)
	return Version{info.Size(), info.ModTime().UnixNano(), fmt.Sprint(raw.Ino, " ", changeTime(raw))}
}

// Open implements Store.
func (Local) Open(path string, version Version) (Reader, error) {
	return openInode(path, version, os.O_RDONLY)
}

// openInode opens a path that must still lead to the inode of a version.
func openInode(path string, version Version, flag int) (Reader, error) {
	file, err := os.OpenFile(path, flag, 0)
	if err != nil {
		return nil, err
	}
	inode, _, _ := strings.Cut(version.Tag, " ")
	if info, err := file.Stat(); err != nil || !strings.HasPrefix(versionOf(info).Tag, inode+" ") {
		file.Close()
		return nil, errkind.Errorf(ErrChanged, "%s was replaced while it was in use", path)
	}
	return file, nil
}

// ReadFile implements Store. It reads pipes too.
func (Local) ReadFile(path string, limit int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var data bytes.Buffer
	if info, err := file.Stat(); err == nil {
		data.Grow(int(min(info.Size(), limit)) + bytes.MinRead)
	}
	_, err = data.ReadFrom(io.LimitReader(file, limit))
	return data.Bytes(), err
}

// WriteFile implements Store. It follows a link, keeps the mode, and writes to a pipe or a device directly.
func (Local) WriteFile(path string, write func(io.Writer) error) error {
	// A rename alone would replace a read-only file.
	if old, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
		if info, err := old.Stat(); err == nil && !info.Mode().IsRegular() {
			return errors.Join(write(old), old.Close())
		}
		old.Close()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	path = Real(path)
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(Dir(path)), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err == nil {
		defer func() { _ = file.Cleanup() }() // It has nothing to do after a success.
		err = InOrder(func() error { return write(file) }, file.CloseAtomicallyReplace)
	}
	if err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	return nil
}
