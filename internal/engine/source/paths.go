package source

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"regexp"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/files"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/shard/run"
)

// Locate returns where the checkpoint or the config that the user named lies.
func Locate(path string) (string, error) {
	if err := CheckLocal(path); err != nil {
		return "", err
	}
	if run.Unfinished(path) {
		return "", errkind.Errorf(run.ErrUnfinished, "%s is an unfinished output of moeckpt; repeat its conversion with --resume", path)
	}
	if _, err := os.Stat(path); err == nil {
		path = files.Clean(path)
	}
	path, err := hf.Resolve(path)
	if err != nil {
		return "", err
	}
	if _, err = os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		err = errkind.Errorf(fs.ErrNotExist, "%s does not exist", path)
	}
	return path, err
}

var urlScheme = regexp.MustCompile(`^\w[\w+.-]*://`)

// CheckLocal refuses a URL, which the system would take for a path in a directory named like "s3:".
func CheckLocal(path string) error {
	if urlScheme.MatchString(path) {
		return fmt.Errorf("%s is a URL, and moeckpt reads and writes only local files; copy the checkpoint, or mount its storage", path)
	}
	return nil
}

// CheckApart refuses a destination whose writing or replacing would change the source. Directories
// are compared by identity, since links and mounts give one many names.
func (c *Checkpoint) CheckApart(dst string) error {
	for dir := range ancestors(realPath(dst)) {
		if files.Same(dir, c.Path) {
			return fmt.Errorf("%s is, or lies inside, the source %s, which is never changed; choose another destination", dst, c.Path)
		}
	}
	for _, territory := range run.Territory(dst) {
		if !isDir(territory) {
			continue
		}
		seen := map[string]bool{}
		for _, file := range c.files() {
			for dir := range ancestors(filepath.Dir(realPath(file.Name()))) {
				if !seen[dir] && files.Same(territory, dir) {
					return fmt.Errorf("%s holds %s, which is part of the source; choose another destination", territory, file.Name())
				}
				seen[dir] = true
			}
		}
	}
	return nil
}

// ancestors yields a path and each directory above it.
func ancestors(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for yield(path) && path != filepath.Dir(path) {
			path = filepath.Dir(path)
		}
	}
}

// realPath resolves the links in as much of a path as exists.
func realPath(path string) string { return files.Real(path) }

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
