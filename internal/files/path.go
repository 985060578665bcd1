package files

import (
	"os"
	"path/filepath"
	"strings"
)

// Clean is filepath.Clean, except that ".." after a link to a directory leads to that directory's
// parent, as it does for the system. Names can then be joined to the result by their spelling.
func Clean(path string) string {
	if !strings.Contains(path, "..") {
		return filepath.Clean(path)
	}
	clean := "."
	if filepath.IsAbs(path) {
		clean = "/"
	}
	for name := range strings.SplitSeq(path, "/") {
		if name == ".." && isLinkToDirectory(clean) {
			if target, err := filepath.EvalSymlinks(clean); err == nil {
				clean = target
			}
		}
		clean = filepath.Join(clean, name)
	}
	return clean
}

func isLinkToDirectory(path string) bool {
	_, errLink := os.Readlink(path)
	info, err := os.Stat(path)
	return errLink == nil && err == nil && info.IsDir()
}

// Real returns the absolute path, with the links resolved in as much of it as exists.
func Real(path string) string {
	// filepath.Abs would take ".." off $PWD, which may name the working directory through a link.
	if dir, err := os.Getwd(); err == nil && !filepath.IsAbs(path) {
		path = dir + "/" + path
	}
	path = Clean(path)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if parent := filepath.Dir(path); parent != path && filepath.IsAbs(path) {
		return filepath.Join(Real(parent), filepath.Base(path))
	}
	return path
}

// Same reports whether two paths lead to one file or directory, by whatever links and mounts.
func Same(a, b string) bool {
	infoA, errA := stat(a)
	infoB, errB := stat(b)
	return errA == nil && errB == nil && (os.SameFile(infoA, infoB) || versionOf(infoA) == versionOf(infoB))
}
